"""Lists of names, in the forms that the flags and their keywords take."""

import os
from collections.abc import Sequence
from pathlib import Path

from .errors import InputError

Names = Sequence[str] | os.PathLike[str]  # as `listed` takes them


def listed(names: Names | None) -> list[str]:
    """Class names from a list, from "a,b,c", or from a text file with one name a line.

    Text is a file's name if it ends in .txt or .names. The names in a list are taken as they are.
    """
    if not isinstance(names, str | os.PathLike):
        return list(names or ())
    if isinstance(names, str) and not names.lower().endswith((".txt", ".names")):
        return comma_separated(names)
    try:
        lines = Path(os.path.expanduser(names)).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{names} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{names}: {error.strerror}") from None
    return [line.strip() for line in lines if line.strip()]


def comma_separated(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]
