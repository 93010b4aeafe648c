"""What the candidates' boxes and scores say about each of them, whatever the detector.

Shapes: G groups of M candidates, best first; J neighbours of each. "Above" is "ranked higher in
the same class". Nothing here carries a gradient.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..boxes import area, intersection, iou
from ..predictions import Detections, Predictions

NEIGHBOURS = 8
NUM_PORTABLE_CUES, NUM_LOCAL_CUES, NUM_PAIR_CUES = 11, 9, 8
CPU_TILE, GPU_TILE = 2**17, 2**24  # pairs worked on at once


class Overlaps(NamedTuple):
    """(G, M) each, but for the neighbours."""

    covered: Tensor  # the highest IoU with one above
    decay: Tensor  # Matrix NMS's exponent: max over j above of IoU^2 - covered_j^2
    inside: Tensor  # the largest share of this box in a confident box above
    around: Tensor  # how many confident boxes above lie in this one
    support: Tensor  # (G, M, 3): score mass that overlaps loosely, closely, and from above
    neighbours: Tensor  # (G, M, J), indices into the G x M candidates
    is_neighbour: Tensor  # (G, M, J); False where there are fewer than J


@torch.no_grad()
def find_overlaps(candidates: Detections) -> Overlaps:
    """Compares every pair, a few rows at a time."""
    boxes, scores, classes, _ = candidates
    groups, count = scores.shape
    position = torch.arange(count, device=scores.device)
    areas, root_scores = area(boxes).clamp(min=1e-3), scores.sqrt()[:, None]
    tiles = [slice(None)]  # a traced loop would fix M
    if not torch.jit.is_tracing():
        step = max((CPU_TILE if scores.is_cpu else GPU_TILE) // scores.numel(), 16)
        tiles = [slice(start, start + step) for start in range(0, count, step)]

    parts, covered = [], scores[:, :0]
    for rows in tiles:
        seen = slice(rows.stop)  # no later candidate is above one of these rows
        same = classes[:, rows, None] == classes[:, None]
        shared = intersection(boxes[:, rows, None], boxes[:, None]) * same
        overlap = shared / (areas[:, rows, None] + areas[:, None] - shared)
        is_above = (position[rows, None] > position[seen]).to(scores.dtype)
        above = overlap[..., seen] * is_above
        covered = torch.cat([covered, above.amax(dim=2)], dim=1)
        above = above * above
        confident = (
            shared[..., seen] * is_above * (scores[:, seen] * (1 - covered))[:, None].square()
        )

        close = overlap * overlap
        loose_mass = close @ scores[..., None]
        close_mass = (close * close * close) @ scores[..., None]
        preference = close * root_scores
        preference = torch.cat(
            [preference[..., seen] * (1 + is_above), preference[..., rows.stop or count :]], dim=2
        )
        weight, neighbours = F.pad(preference, (0, NEIGHBOURS)).topk(NEIGHBOURS, sorted=True)
        parts.append(
            Overlaps(
                covered[:, rows],
                (above - covered.square()[:, None]).amax(dim=2).clamp(min=0),
                confident.amax(dim=2) / areas[:, rows],
                (confident @ (1 / areas[:, seen, None]))[..., 0].clamp(max=3),
                torch.cat([loose_mass, close_mass, above @ scores[:, seen, None]], dim=2),
                torch.where(weight > 0, neighbours, position[rows, None]),
                weight > 0,
            )
        )
    whole = Overlaps(*(torch.cat(field, dim=1) for field in zip(*parts))) if parts[1:] else parts[0]
    first = torch.arange(groups, device=scores.device)[:, None, None] * count
    return whole._replace(neighbours=whole.neighbours + first)


class Cues(NamedTuple):
    portable: Tensor  # (G, M, NUM_PORTABLE_CUES): mean the same for every detector and dataset
    local: Tensor  # (G, M, NUM_LOCAL_CUES): their meaning must be learned for each
    pairs: Tensor  # (G, M, J, NUM_PAIR_CUES)


@torch.no_grad()
def describe(candidates: Detections, overlaps: Overlaps, predictions: Predictions) -> Cues:
    """The network's inputs, each of about unit size."""
    boxes, scores, _, rows = candidates
    sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)
    areas = sides[..., 0] * sides[..., 1]
    logits = _log(scores, 1e-4) - _log(1 - scores, 1e-4)

    index = overlaps.neighbours
    own = torch.arange(scores.numel(), device=scores.device).view_as(scores)[..., None]
    others = boxes.flatten(0, 1)[index]
    shared = intersection(boxes[..., None, :], others)
    overlap = iou(boxes[..., None, :], others)
    is_above = (index < own).to(scores.dtype)
    pairs = [
        overlap,
        overlap * is_above,
        is_above,
        (index == own).to(scores.dtype),
        shared / areas[..., None],
        shared / areas.flatten()[index],
        (logits.flatten()[index] - logits[..., None]) / 2,
        _small(1 - overlap),
    ]

    # How well the neighbours agree on the box is the best sign of how well it fits.
    votes = (overlap.square().square() * scores.flatten()[index] * overlaps.is_neighbour)[..., None]
    votes = votes / votes.sum(dim=2, keepdim=True).clamp(min=1e-9)
    consensus = (votes * others).sum(dim=2)
    spread = (votes * (others - consensus[..., None, :]).abs()).sum(dim=2)
    spread = spread / torch.cat([sides, sides], dim=-1)
    at_edge = torch.cat([boxes[..., :2] < 1, boxes[..., 2:] > predictions.corner - 1], dim=-1)
    portable = [
        logits / 2,
        scores,
        overlaps.covered,
        _small(1 - overlaps.covered),
        overlaps.decay,
        overlaps.inside,
        overlaps.around,
        _small(spread.mean(dim=-1)),
        _small(spread.amax(dim=-1)),
        _small(1 - iou(boxes, consensus)),
        (predictions.scores.sum(dim=1)[rows] - scores).clamp(max=1),  # its other classes
    ]

    proposals = predictions.proposals[rows]
    unmoved = iou(boxes, proposals)
    local = [
        *_log(overlaps.support, 0.01).unbind(dim=-1),
        at_edge.to(scores.dtype).sum(dim=-1) / 2,
        unmoved,
        _small(1 - unmoved),
        (areas / area(proposals).clamp(min=1)).log().clamp(-2, 2),
        areas.log() / 2 - 4,
        (sides[..., 0] / sides[..., 1]).log().abs(),
    ]
    return Cues(*(torch.stack(cues, dim=-1) for cues in (portable, local, pairs)))


def _log(values: Tensor, floor: float) -> Tensor:
    return (values + floor).log() / 2


def _small(values: Tensor) -> Tensor:
    """Spreads out values near 0."""
    return _log(values, 0.005) + 1.5
