"""Holding the detections of all windows until they are merged, in nearly constant memory.

A detection's box and score take a few bytes, but its features and its mask take kilobytes, and are
needed only a region at a time.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO

import torch
from torch import Tensor

from ...outputs.writing import naming

IN_MEMORY = 2**24  # bytes of one field; with more, it moves to a temporary file


class Spool(ExitStack):
    """A table of tensors that grows by rows. Its files have no names, and go when it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[str, IO[bytes]] = {}
        self._empty: dict[str, Tensor] = {}  # each field with no rows, for its type and shape
        self._length = 0

    def append(self, fields: dict[str, Tensor]) -> None:
        """Add rows (N, ...) on the CPU. The first that are not empty decide what the fields are."""
        if not self._length:
            self._empty = {name: rows[:0].clone() for name, rows in fields.items()}
        if not (count := len(next(iter(fields.values())))):
            return
        for name, like in self._empty.items():
            if name not in self._files:
                self._files[name] = self.enter_context(SpooledTemporaryFile(IN_MEMORY))  # noqa: SIM115
            file, rows = self._files[name], fields[name].to(like.dtype).contiguous()
            with naming(gettempdir()):
                file.seek(self._length * _row_bytes(like))
                file.write(rows.view(torch.uint8).numpy().data)
                file.flush()
        self._length += count

    def read(self, names: Iterable[str], rows: Tensor | None = None) -> dict[str, Tensor]:
        """Those of the fields that it has, at the indices `rows` (M,), or whole."""
        spans = [(0, self._length)] if rows is None else [(row, 1) for row in rows.tolist()]
        return {name: self._read(name, spans) for name in names if name in self._empty}

    def _read(self, name: str, spans: list[tuple[int, int]]) -> Tensor:
        like, data = self._empty[name], bytearray()
        size = _row_bytes(like)
        for start, count in spans if self._length else ():
            self._files[name].seek(start * size)
            data += self._files[name].read(count * size)
        return torch.frombuffer(data, dtype=like.dtype).view(-1, *like.shape[1:]) if data else like


def _row_bytes(rows: Tensor) -> int:
    return rows.shape[1:].numel() * rows.element_size()
