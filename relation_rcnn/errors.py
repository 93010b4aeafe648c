# Detectron2 calls its libraries in deprecated ways, which users cannot change.
DETECTRON2_WARNINGS = (
    "torch.meshgrid|pkg_resources|.*torch.cuda.amp|Creating a tensor from a list|TypedStorage is"
    "|`torch.jit.script` is"
)


class InputError(ValueError):
    """A mistake in what the user gave. The commands print its message with no traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, and what was done is saved. `except Exception` lets it pass."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)  # both, so that it survives pickling
        self.signal_number = signal_number

    def __str__(self) -> str:
        return self.args[0]
