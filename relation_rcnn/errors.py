class InputError(ValueError):
    """A mistake in what the user gave. The commands print its message with no traceback."""


class Interrupted(Exception):
    """A signal stopped the work, and what was done is saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)  # both, so that it survives pickling
        self.signal_number = signal_number

    def __str__(self) -> str:
        return self.args[0]
