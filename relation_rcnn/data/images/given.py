"""The forms in which a program may pass an image."""

from os import PathLike

import numpy as np
from PIL import Image

from ...errors import InputError
from .decoding import from_pillow, read_image
from .depth import to_8_bit

ImageLike = np.ndarray | Image.Image | str | PathLike[str]


def to_bgr(image: ImageLike) -> np.ndarray:
    """H x W x 3 uint8 BGR, from a path, a Pillow image, or a BGR or grey array of any real type."""
    if isinstance(image, str | PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if not isinstance(image, np.ndarray):
        hint = " cv2.imread returns None for a file that it cannot read." if image is None else ""
        raise InputError(
            f"Expected a BGR image as a NumPy array, a Pillow image or a path, not {type(image)}."
            + hint
        )
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)) or not image.size:
        raise InputError(
            f"Expected a BGR image of shape (H, W, 3), or a grey one of (H, W), not {image.shape}. "
            "relation_rcnn.data.read_image reads any image file into that form."
        )
    if image.dtype.kind not in "buif":
        raise InputError(f"Expected a BGR image of real numbers, not of {image.dtype}.")
    image = np.atleast_3d(to_8_bit(image))
    return image if image.shape[2] == 3 else image.repeat(3, axis=2)
