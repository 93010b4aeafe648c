"""Bringing a checkpoint of an earlier format up to the present one, as it is read."""

from typing import Any


def _from_1(config: dict[str, Any]) -> None:
    """Format 1 drew its automatic validation split by shuffling all of the images."""
    config["DATASETS"] = config.get("DATASETS", {}) | {"HOLD_OUT": "shuffled"}


MIGRATIONS = {1: _from_1}  # each takes a stored config from that version to the next
FORMAT_VERSION = max(MIGRATIONS) + 1


def migrate(config: dict[str, Any], version: int) -> None:
    """Change a config that was stored in this version of the format, in place."""
    for step in range(version, FORMAT_VERSION):
        MIGRATIONS[step](config)
