"""Whether a video file is whole, by the size and the duration that its container states.

OpenCV's frame count cannot tell. A whole file gives fewer frames than that if its frame rate
varies, if its sound outlasts its picture, or if it was trimmed without encoding it again.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

PAGE = 4096
MATROSKA_SEGMENT = bytes.fromhex("18538067")
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
FLV_FILE_SIZE = b"\x00\x08filesize\x00"
TS_PACKETS = {188: 0, 192: 4, 204: 0}  # the sizes of MPEG-TS packets, and where their sync byte is
MP4_STARTS = (b"ftyp", b"moov", b"mdat", b"wide")


def is_cut_short(path: Path) -> bool:
    """Whether the file's end is missing or blank. A stream states no size."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - PAGE, 0))
        if not any(file.read()):  # a download that set its space aside, and did not finish
            return True
        try:
            return _stated_size(file) > size
        except (struct.error, IndexError):  # it ends inside a header
            return True


def ends_inside_packet(path: Path) -> bool:
    """Whether the file is an MPEG-TS stream whose last packet is not whole."""
    with path.open("rb") as file:
        head = file.read(PAGE)
    sizes = [size for size, sync in TS_PACKETS.items() if set(head[sync::size]) == {0x47}]
    return bool(sizes) and all(path.stat().st_size % size for size in sizes)


def mp4_seconds(path: Path) -> float:
    """How long an MP4 or MOV file shows its picture, after any trimming; 0 if it does not say."""
    with path.open("rb") as file, suppress(struct.error):
        if file.read(8)[4:] not in MP4_STARTS:
            return 0
        for movie in (box[1:] for box in _boxes(file) if box[0] == b"moov"):
            ticks = 0  # in a second
            for kind, start, _ in _boxes(file, *movie):
                file.seek(start)
                head = file.read(104)
                if kind == b"mvhd":
                    (ticks,) = struct.unpack_from(">I", head, 20 if head[:1] == b"\1" else 12)
                elif kind == b"trak" and ticks and head[4:8] == b"tkhd":
                    layout = ">36xQ52xI" if head[8:9] == b"\1" else ">28xI52xI"
                    duration, width = struct.unpack_from(layout, head)
                    if width:  # sound has none
                        return 0 if duration in (2**32 - 1, 2**64 - 1) else duration / ticks
    return 0


def _stated_size(file: BinaryIO) -> float:
    file.seek(0)
    head = file.read(PAGE)
    if head.startswith(b"RIFF"):
        return _end_of_avi(file)
    if head[4:8] in MP4_STARTS:
        return max((end for _, _, end in _boxes(file)), default=0)
    if head.startswith(b"\x1a\x45\xdf\xa3") and (rest := head.partition(MATROSKA_SEGMENT)[2]):
        width = 9 - rest[0].bit_length()  # the leading zeros give the number's own length
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(rest[:width], "big") & unknown
        return 0 if length == unknown else len(head) - len(rest) + width + length
    if head.startswith(b"FLV") and (rest := head.partition(FLV_FILE_SIZE)[2]):
        return struct.unpack_from(">d", rest)[0]
    if rest := head.partition(ASF_FILE_PROPERTIES)[2]:
        return struct.unpack_from("<Q", rest, 24)[0]
    return 0


def _end_of_avi(file: BinaryIO) -> int:
    end = file.seek(0)
    while file.read(4) == b"RIFF":  # a long file has several
        (length,) = struct.unpack("<I", file.read(4))
        if length == 2**32 - 1:  # written to a pipe
            break
        end = file.seek(end + 8 + length)
    return end


def _boxes(file: BinaryIO, start: int = 0, end: int = 2**62) -> Iterator[tuple[bytes, int, int]]:
    """The MP4 boxes in this range: each one's type, and where its content starts and ends."""
    while file.seek(start) < end and (box := file.read(16))[4:8].isalnum():
        (length,), header = struct.unpack_from(">I", box), 8
        if length == 1:
            (length,), header = struct.unpack_from(">q", box, 8), 16
        if not 8 <= length < 2**42:  # 0 stands for the rest of the file
            break
        yield box[4:8], start + header, start + length
        start += length
