class InputError(ValueError):
    """A mistake in what the user gave. The commands print its message with no traceback."""
