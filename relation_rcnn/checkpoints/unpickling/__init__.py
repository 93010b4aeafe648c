"""Opening checkpoints with only the classes that cannot run code."""
