"""Large images: the windows that cover one, detecting on them, and merging what they give."""
