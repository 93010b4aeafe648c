"""Overlap between boxes given as x1, y1, x2, y2."""

from torch import Tensor


def area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """The areas shared by boxes (..., 4) whose leading shapes broadcast."""
    ax1, ay1, ax2, ay2 = _edges(a)
    bx1, by1, bx2, by2 = _edges(b)
    width = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu_()
    return width * (ay2.minimum(by2) - ay1.maximum(by1)).relu_()


def iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of boxes (..., 4) whose leading shapes broadcast; 0 where neither has an area."""
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared).clamp_(min=1e-12)


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """(..., A, 4), (..., B, 4) -> (..., A, B)."""
    return iou(a.unsqueeze(-2), b.unsqueeze(-3))


def _edges(boxes: Tensor) -> tuple[Tensor, ...]:
    """Each in one piece of memory, which broadcasts faster. ONNX cannot move an axis of -1."""
    return boxes.movedim(boxes.dim() - 1, 0).contiguous().unbind()
