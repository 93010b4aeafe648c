"""Overlap between boxes given as x1, y1, x2, y2."""

from torch import Tensor


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """The areas shared by boxes (..., 4) whose leading shapes broadcast."""
    ax1, ay1, ax2, ay2 = (side.contiguous() for side in a.unbind(-1))
    bx1, by1, bx2, by2 = (side.contiguous() for side in b.unbind(-1))
    width = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu_()
    return width * (ay2.minimum(by2) - ay1.maximum(by1)).relu_()


def iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of boxes (..., 4) whose leading shapes broadcast; 0 where neither has an area."""
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared).clamp_(min=1e-12)


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """(..., A, 4), (..., B, 4) -> (..., A, B)."""
    return iou(a.unsqueeze(-2), b.unsqueeze(-3))
