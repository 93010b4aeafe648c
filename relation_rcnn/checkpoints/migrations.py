"""Bringing a checkpoint of an earlier format up to the present one, as it is read."""

from typing import Any


def _from_1(config: dict[str, Any]) -> None:
    """Format 1 drew its automatic validation split by shuffling all of the images."""
    config["DATASETS"] = config.get("DATASETS", {}) | {"HOLD_OUT": "shuffled"}


FORMAT_VERSION = 3  # it adds the proposal filter, and needs no change to a file of format 2
MIGRATIONS = {1: _from_1}  # each takes a stored config from that version to the next


def migrate(config: dict[str, Any], version: int) -> None:
    """Change a config that was stored in this version of the format, in place."""
    for source, migration in MIGRATIONS.items():
        if version <= source:
            migration(config)
