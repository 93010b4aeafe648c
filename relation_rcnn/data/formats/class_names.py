"""Makes one class of names that people typed in different ways."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from ..dataset import Labels

_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])([\s_]+-[\s_]+|[\s_]+|-+)(?=[^\W_])")


def class_key(name: str) -> str:
    """The same for Hard-Hat, hard_hat and hard hat, but not for A- and A, or level -1 and level 1.

    A name of one letter keeps its case, as glyphs need.
    """
    name = unicodedata.normalize("NFKC", name)  # full-width letters, as Asian keyboards type them
    return name if len(name) == 1 else _BETWEEN_WORDS.sub(" ", name.casefold())


def respelled(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Each name as `known` spells it, so that Car is car and traffic_light is traffic light.

    A name is left as it is if it is known. Several may become one.
    """
    exact = set(known)
    spellings = {class_key(name): name for name in reversed(known)}
    return [name if name in exact else spellings.get(class_key(name), name) for name in names]


def note_shared_names(names: Iterable[str], path: str, labels: Labels) -> None:
    """Say which of the names, one for each id that a file declares, stand for several ids."""
    for name, count in Counter(names).items():
        if count > 1:
            labels.notes.append(f"Merged the {count} ids that {path} names {name} into one class.")


def merge_spellings(labels: Labels) -> None:
    """Give each class the declared spelling that most of its boxes have."""
    boxes = [box for samples in labels.splits.values() for s in samples for box in s.boxes]
    counts = Counter(box.name for box in boxes)
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys([*sorted(labels.classes, key=lambda n: -counts[n]), *counts]):
        spellings.setdefault(class_key(name), []).append(name)
    renamed = {other: first for first, *others in spellings.values() for other in others}
    labels.notes += [f"Merged the class {old} into {new}." for old, new in renamed.items()]
    for box in boxes:
        box.name = renamed.get(box.name, box.name)
    labels.classes = [name for name in labels.classes if name not in renamed]
    labels.categories = [renamed.get(name, name) for name in labels.categories]
    for ids in labels.category_ids.values():
        for old in sorted(renamed.keys() & ids.keys()):
            ids.setdefault(renamed[old], ids.pop(old))
