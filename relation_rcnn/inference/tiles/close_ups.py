"""The windows of a second pass, each centred on an object that the tiles found.

A tile shows an object wherever the grid happens to fall, and often too small for a precise box.
"""

import torch
from detectron2.structures import Instances

from .agreement import Views
from .windows import CONTEXT, OVERLAP, Window

CONFIDENT = 0.3  # the lowest score that gets a close-up
# A close-up also serves each object that is this far inside it, as a share of its side, and whose
# own would not be this many times smaller. So their number grows with the area, even in a crowd.
SHARED_MARGIN, SHARED_RATIO = 0.05, 1.5


def close_ups(found: Instances, tile: int, zoom: float) -> list[Window]:
    """Square windows that show each confident detection whole and large.

    Args:
        found: the detections of all tiles, with their duplicates, in the image's pixels.
        tile: the side of the smallest tiles.
        zoom: the most that a close-up may enlarge an object, against those tiles.
    """
    corner = torch.tensor(found.image_size[::-1])
    order = found.scores.argsort(descending=True, stable=True)
    boxes = found.pred_boxes.tensor[order[found.scores[order] > CONFIDENT]]
    sizes = (boxes[:, 2:] - boxes[:, :2]).amax(dim=1)
    sides = (CONTEXT * sizes).clamp(min=tile / zoom).long()
    # The whole image, or a tile of the same side, shows the others as well as a close-up would.
    wanted = (sides < corner.max()) & ((sides < tile) | (sizes > OVERLAP * tile))
    windows = []
    while wanted.any():
        boxes, sides = boxes[wanted], sides[wanted]
        side = sides[0]
        start = ((boxes[0, :2] + boxes[0, 2:] - side) / 2).long().minimum(corner - side).clamp(0)
        window = torch.cat([start, start + side])
        windows.append(Window(*window.tolist()))
        margins = Views.of(window[None].float(), corner).margin(boxes)
        wanted = (margins <= SHARED_MARGIN) | (side >= SHARED_RATIO * sides)
        wanted[0] = False
    return windows
