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
    shared: Tensor  # (G, M, J), the area in common with each
    overlap: Tensor  # (G, M, J), the IoU with each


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

    parts, covered, column = [], scores[:, :0], scores[..., None]
    for rows in tiles:
        seen = slice(rows.stop)  # no later candidate is above one of these rows
        own, own_areas = position[rows, None], areas[:, rows, None]
        same = classes[:, rows, None] == classes[:, None]
        shared = intersection(boxes[:, rows, None], boxes[:, None]) * same
        overlap = shared / (own_areas + areas[:, None] - shared)
        is_above = (own > position).to(scores.dtype)
        above = overlap[..., seen] * is_above[:, seen]
        highest = above.amax(dim=2)
        covered = torch.cat([covered, highest], dim=1)
        above = above * above
        certainty = (scores[:, seen] * (1 - covered)).square()[:, None]
        confident = shared[..., seen] * is_above[:, seen] * certainty

        close = overlap * overlap
        masses = [close @ column, (close * close * close) @ column, above @ column[:, seen]]
        preference = close * root_scores
        preference = preference.addcmul(preference, is_above)  # one above counts twice
        weight, neighbours = F.pad(preference, (0, NEIGHBOURS)).topk(NEIGHBOURS, sorted=True)
        real = weight > 0
        neighbours = torch.where(real, neighbours, own)
        parts.append(
            Overlaps(
                highest,
                (above - covered.square()[:, None]).amax(dim=2).relu(),
                confident.amax(dim=2) / areas[:, rows],
                (confident / areas[:, None, seen]).sum(dim=2).clamp(max=3),
                torch.cat(masses, dim=2),
                neighbours,
                real,
                shared.gather(2, neighbours),
                overlap.gather(2, neighbours),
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
    width, height = sides.unbind(dim=-1)
    areas = width * height
    logits = ((scores + 1e-4) / (1 + 1e-4 - scores)).log() / 2

    index, overlap = overlaps.neighbours, overlaps.overlap
    own = torch.arange(scores.numel(), device=scores.device).view_as(scores)[..., None]
    table = torch.cat([boxes, torch.stack([areas, logits, scores], dim=-1)], dim=-1)
    others = F.embedding(index, table.flatten(0, 1))
    other_boxes = others[..., :4]
    other_areas, other_logits, other_scores = others[..., 4:].unbind(dim=-1)
    is_above = (index < own).to(scores.dtype)
    pairs = [
        overlap,
        overlap * is_above,
        is_above,
        (index == own).to(scores.dtype),
        overlaps.shared / areas[..., None],
        overlaps.shared / other_areas,
        (other_logits - logits[..., None]) / 2,
        _small(1 - overlap),
    ]

    # How well the neighbours agree on the box is the best sign of how well it fits.
    votes = (overlap.square().square() * other_scores * overlaps.is_neighbour)[..., None]
    votes = votes / votes.sum(dim=2, keepdim=True).clamp(min=1e-9)
    consensus = (votes * other_boxes).sum(dim=2)
    spread = (votes * (other_boxes - consensus[..., None, :]).abs()).sum(dim=2)
    spread = spread / torch.cat([sides, sides], dim=-1)
    proposals = predictions.proposals[rows]
    agreement, unmoved = iou(boxes[None], torch.stack([consensus, proposals])).unbind()
    gaps = 1 - torch.stack([overlaps.covered, agreement, unmoved])
    spreads = torch.stack([spread.mean(dim=-1), spread.amax(dim=-1)])
    uncovered, dissent, moved, mean_spread, widest = _small(torch.cat([gaps, spreads])).unbind()
    portable = [
        logits / 2,
        scores,
        overlaps.covered,
        uncovered,
        overlaps.decay,
        overlaps.inside,
        overlaps.around,
        mean_spread,
        widest,
        dissent,
        (predictions.scores.sum(dim=1)[rows] - scores).clamp(max=1),  # its other classes
    ]

    margins = torch.cat([boxes[..., :2], predictions.corner - boxes[..., 2:]], dim=-1)
    local = [
        *_log(overlaps.support, 0.01).unbind(dim=-1),
        (margins < 1).to(scores.dtype).sum(dim=-1) / 2,
        unmoved,
        moved,
        (areas / area(proposals).clamp(min=1)).log().clamp(-2, 2),
        areas.log() / 2 - 4,
        (width / height).log().abs(),
    ]
    return Cues(*(torch.stack(cues, dim=-1) for cues in (portable, local, pairs)))


def _log(values: Tensor, floor: float) -> Tensor:
    return (values + floor).log() / 2


def _small(values: Tensor) -> Tensor:
    """Spreads out values near 0."""
    return _log(values, 0.005) + 1.5
