"""Whether a video file is whole, by the size that its container states.

OpenCV's frame count cannot tell. A whole file gives fewer frames than that if its frame rate
varies, if its sound outlasts its picture, or if it was trimmed without encoding it again.
"""

import struct
from pathlib import Path
from typing import BinaryIO

PAGE = 4096
MATROSKA_SEGMENT = bytes.fromhex("18538067")
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
FLV_FILE_SIZE = b"\x00\x08filesize\x00"


def is_cut_short(path: Path) -> bool:
    """Whether the file's end is missing or blank. A stream, such as MPEG-TS, states no size."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - PAGE, 0))
        if not any(file.read()):  # a download that set its space aside, and did not finish
            return True
        try:
            return _stated_size(file) > size
        except (struct.error, IndexError):  # it ends inside a header
            return True


def _stated_size(file: BinaryIO) -> float:
    file.seek(0)
    head = file.read(PAGE)
    if head.startswith(b"RIFF"):
        return _end_of_avi(file)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        return _end_of_mp4(file)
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


def _end_of_mp4(file: BinaryIO) -> int:
    end = file.seek(0)
    while (box := file.read(16))[4:8].isalnum():
        (length,) = struct.unpack_from(">I", box)
        if length == 1:
            (length,) = struct.unpack_from(">q", box, 8)
        if not 8 <= length < 2**42:  # 0 stands for the rest of the file
            break
        end = file.seek(end + length)
    return end
