"""Functions with an ONNX form of their own, where the tracing exporter has none or a slow one.

Each `forward` says in PyTorch what its `symbolic` does in the graph.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.data.transforms import ResizeTransform
from detectron2.structures import heatmaps_to_keypoints
from torch import Tensor
from torchvision.ops import nms

OPSET = 18  # the first whose Resize can antialias
DOMAIN = "relation_rcnn"
# ONNX functions, in its text format. `tracing` inlines them, so a file has only standard operators.
POOL_WINDOWS = """
PoolWindows (map, starts, ends, downs, heights, acrosses, widths) => (pooled) {
    shape = Shape <end = 1> (starts)
    count = Squeeze (shape)
    first = Constant <value_ints = [0]> ()
    second = Constant <value_ints = [1]> ()
    both = Constant <value_ints = [0, 1]> ()
    plane = Squeeze (map, first)
    always = Constant <value = bool {1}> ()
    pooled = Loop (count, always) <body = one_window (int64 i, bool go)
    => (bool go_on, float[?, ?] bins) {
        start = Gather (starts, i)
        end = Gather (ends, i)
        window = Slice (plane, start, end, both)
        height = Gather (heights, i)
        long_down = Gather (downs, i)
        down = Slice (long_down, first, height, second)
        width = Gather (widths, i)
        long_across = Gather (acrosses, i)
        across = Slice (long_across, first, width, second)
        narrowed = MatMul (across, window)
        rows = Flatten (narrowed)
        bins = MatMul (down, rows)
        go_on = Identity (go)
    }>
}
"""
# Resizing is linear, so resized identity matrices resize all of a box's heatmaps in two products.
FIND_KEYPOINTS = """
FindKeypoints (heatmaps, boxes) => (keypoints) {
    one = Constant <value_float = 1.0> ()
    half = Constant <value_float = 0.5> ()
    second = Constant <value_ints = [1]> ()
    plane = Constant <value_ints = [2, 3]> ()
    last = Constant <value_ints = [3]> ()
    always = Constant <value = bool {1}> ()
    rows = Unsqueeze (boxes, second)
    near, far = Split <axis = 2, num_outputs = 2> (rows)
    spans = Sub (far, near)
    sides = Max (spans, one)
    whole_sides = Ceil (sides)
    sizes = Cast <to = 7> (whole_sides)
    widths, heights = Split <axis = 2, num_outputs = 2> (sizes)

    shape = Shape <end = 1> (boxes)
    count = Squeeze (shape)
    map_side = Shape <start = 3> (heatmaps)
    square = Concat <axis = 0> (map_side, map_side)
    zeros = ConstantOfShape (square)
    identity = EyeLike (zeros)
    peaks, logits = Loop (count, always) <body = one_box (int64 i, bool go)
    => (bool go_on, int64[?, 1] peak, float[?, 1] logit) {
        box_width = Gather (widths, i)
        width = Squeeze (box_width, second)
        wide = Concat <axis = 0> (map_side, width)
        across = Resize <mode = "cubic"> (identity, , , wide)
        box_height = Gather (heights, i)
        height = Squeeze (box_height, second)
        tall = Concat <axis = 0> (height, map_side)
        down = Resize <mode = "cubic"> (identity, , , tall)
        maps = Gather (heatmaps, i)
        widened = MatMul (maps, across)
        resized = MatMul (down, widened)
        flat = Flatten (resized)
        peak = ArgMax <axis = 1> (flat)
        logit = GatherElements <axis = 1> (flat, peak)
        go_on = Identity (go)
    }>

    x = Mod (peaks, widths)
    y = Div (peaks, widths)
    pixels = Concat <axis = 2> (x, y)
    corners = Cast <to = 1> (pixels)
    centres = Add (corners, half)
    step = Div (sides, whole_sides)
    offsets = Mul (centres, step)
    places = Add (offsets, near)
    tops = Unsqueeze (logits, last)
    lowered = Sub (heatmaps, tops)
    shares = Exp (lowered)
    sums = ReduceSum (shares, plane)
    totals = Squeeze (sums, last)
    scores = Reciprocal (totals)
    keypoints = Concat <axis = 2> (places, scores)
}
"""
FUNCTIONS = [
    f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}]> {text}'
    for text in (POOL_WINDOWS, FIND_KEYPOINTS)
]


class Resize(torch.autograd.Function):
    """Bilinear resizing of (1, H, W, 3) to `shape`: uint8 as Pillow does it, float as PyTorch."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, shape: Tensor) -> Tensor:
        size = shape[1:3].tolist()
        if image.is_floating_point():
            resized = F.interpolate(image.permute(0, 3, 1, 2), size, mode="bilinear")
            return resized.permute(0, 2, 3, 1)
        pixels = image[0].numpy()
        return torch.tensor(ResizeTransform(*pixels.shape[:2], *size).apply_image(pixels))[None]

    @staticmethod
    def symbolic(graph: Any, image: Any, shape: Any) -> Any:
        # On uint8, ONNX Runtime takes Pillow's steps: across, rounding to 8 bits, and then down.
        smooth = int(image.type().dtype() == torch.uint8)
        nothing = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
        options = {"mode_s": "linear", "antialias_i": smooth, "exclude_outside_i": smooth}
        resized = graph.op("Resize", image, nothing, nothing, shape, **options)
        return resized.setType(image.type().with_sizes([1, None, None, 3]))


class FirstSurvivors(torch.autograd.Function):
    """Greedy NMS that stops once it has kept `count` (1,) of the boxes (N, 4): their indices."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, count: Tensor, iou: float) -> Tensor:
        return nms(boxes, scores, iou)[: int(count)]

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, count: Any, iou: float) -> Any:
        def constant(value: Any) -> Any:
            return graph.op("Constant", value_t=torch.tensor(value))

        boxes = graph.op("Unsqueeze", boxes, constant([0]))
        scores = graph.op("Unsqueeze", scores, constant([0, 1]))
        kept = graph.op("NonMaxSuppression", boxes, scores, count, constant([iou]))
        return graph.op("Gather", kept, constant(2), axis_i=1)


class PoolWindows(torch.autograd.Function):
    """Weighted sums (R, S, S x C) of the rows and the columns of R windows of one map.

    Args:
        level: the map, (1, H, W, C).
        starts, ends: (R, 2), each window's first row and column, and those after its last.
        downs, acrosses: (R, S, T), each bin's weights of the window's rows, and of its columns.
        heights, widths: (R, 1), how many of those T are in the window.
    """

    @staticmethod
    def forward(ctx: Any, level: Tensor, *windows: Tensor) -> Tensor:
        size = windows[2].shape[1]
        pooled = level.new_zeros(len(windows[0]), size, size * level.shape[3])
        for bins, start, end, down, height, across, width in zip(pooled, *windows):
            window = level[0, start[0] : end[0], start[1] : end[1]]
            bins[:] = down[:, :height] @ (across[:, :width] @ window).flatten(1)
        return pooled

    @staticmethod
    def symbolic(graph: Any, level: Any, *windows: Any) -> Any:
        pooled = graph.op(f"{DOMAIN}::PoolWindows", level, *windows)
        return pooled.setType(level.type().with_sizes([None, None, None]))


class FindKeypoints(torch.autograd.Function):
    """Each heatmap's peak as x, y and score (R, K, 3), from heatmaps (R, K, S, S) over boxes."""

    @staticmethod
    def forward(ctx: Any, heatmaps: Tensor, boxes: Tensor) -> Tensor:
        return heatmaps_to_keypoints(heatmaps, boxes)[:, :, [0, 1, 3]]

    @staticmethod
    def symbolic(graph: Any, heatmaps: Any, boxes: Any) -> Any:
        keypoints = graph.op(f"{DOMAIN}::FindKeypoints", heatmaps, boxes)
        return keypoints.setType(heatmaps.type().with_sizes([None, None, 3]))
