"""The sides of tiles, by a config's INPUT node. Deciding on tiles needs no PyTorch."""

from numbers import Integral
from typing import Any

from ...errors import InputError

MIN_SIDE = 32
UNRESIZED_SIDE = 800  # of a tile, for a model that has no test size


def native_side(options: Any) -> int:
    """The side of a square that the config's INPUT node leaves at its own size."""
    return min(options.MIN_SIZE_TEST, options.MAX_SIZE_TEST) or UNRESIZED_SIDE


def trained_side(options: Any) -> int:
    """The side of the tiles in which the model sees objects at the scale that it was trained at."""
    return max(options.TILE.SIDE or native_side(options), MIN_SIDE)


def chosen_side(tile: int | bool | None, options: Any) -> int:
    """The side that `tile` asks for, as `Detector` takes it, or 0 for no tiles."""
    chosen = options.TILE.ENABLED if tile is None else tile
    if not isinstance(chosen, Integral) or (chosen and chosen is not True and chosen < MIN_SIDE):
        raise InputError(f"The tiles' side is {tile!r}; use {MIN_SIDE} pixels or more.")
    return trained_side(options) if chosen is True else int(chosen)
