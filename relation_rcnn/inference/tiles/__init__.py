"""Large images: the windows that show one, detecting on them, and merging what they give."""
