"""Learned NMS: the duplicate removal network as a post-processor, with its losses."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.structures import Instances
from torch import Tensor, nn

from ..layers import DuplicateRemoval, OverlapNetwork
from ..layers.candidates import best_of_each_class, best_of_image
from ..layers.constants import constant
from ..layers.float32 import full_precision
from ..layers.nms.targets import duplicate_targets
from ..layers.predictions import Detections, Predictions
from ..paths import PORTABLE_NMS
from .crowds import STOCK_LIMIT, crowd_limit
from .postprocessing import POSTPROCESSOR_REGISTRY, PostProcessor

CORRECT_IOU = 0.5  # a calibrated score is the chance of being correct at this IoU
# Lower-ranked boxes on an object score very low, yet they raise AP. Calibrated scores under
# TAIL are lifted by a root, in order, so that Detectron2's usual cut at 0.05 keeps them.
TAIL, TAIL_ROOT = 0.1, 6
LOWEST_CALIBRATED = 0.02  # the many lower raw scores would decide the fit
EPSILON = 1e-6


@POSTPROCESSOR_REGISTRY.register()
class LearnedNMS(PostProcessor):
    """Scores each candidate s0 * mean(s1), with no greedy NMS behind it."""

    reads_features = True

    @configurable
    def __init__(
        self,
        *,
        feature_dim: int,
        iou_thresholds: Sequence[float] = (0.5, 0.6, 0.7, 0.8, 0.9),
        candidate_threshold: float = 0.01,
        candidates_per_detection: int = 10,
        candidates_per_class: int = 0,
        positive_weight: float = 1.0,
        loss_weight: float = 0.02,
        calibrate: bool = True,
        geometry: str = "overlap",
        pretrained: bool = True,
        score_threshold: float | None = None,
        detections_per_image: int | None = None,
        **network_options: Any,
    ) -> None:
        """
        Args:
            candidates_per_detection: sets the image's budget, with `detections_per_image`.
            candidates_per_class: if above 0, the paper's candidates and loss scale are used.
            pretrained: start from the packaged portable weights, if the network is their shape.
            geometry: "overlap" for `OverlapNetwork`; any other for the paper's `DuplicateRemoval`.
            network_options: for that network.
        """
        super().__init__(score_threshold=score_threshold, detections_per_image=detections_per_image)
        network = (
            OverlapNetwork
            if geometry == "overlap"
            else partial(DuplicateRemoval, geometry=geometry)
        )
        self.network = network(feature_dim, num_thresholds=len(iou_thresholds), **network_options)
        self.iou_thresholds = tuple(iou_thresholds)
        self.candidate_threshold = candidate_threshold
        self.candidates_per_detection = candidates_per_detection
        self.candidates_per_class = candidates_per_class
        self.positive_weight = positive_weight
        self.loss_weight = loss_weight
        # The logarithm of a slope, and an offset, on the final score's logit.
        self.calibration = nn.Parameter(torch.zeros(2)) if calibrate else None
        self.starts_safely = self.network.decay_scale is not None
        if pretrained:
            self._load_portable_weights()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        head, options = cfg.MODEL.ROI_BOX_HEAD, cfg.MODEL.POSTPROCESSOR.LEARNED_NMS
        convolved = head.CONV_DIM * head.POOLER_RESOLUTION**2
        return super().from_config(cfg) | {
            "feature_dim": head.FC_DIM if head.NUM_FC else convolved,
            "iou_thresholds": options.IOU_THRESHOLDS,
            "candidate_threshold": options.CANDIDATE_THRESH,
            "candidates_per_detection": options.CANDIDATES_PER_DETECTION,
            "candidates_per_class": options.CANDIDATES_PER_CLASS,
            "positive_weight": options.POSITIVE_WEIGHT,
            "loss_weight": options.LOSS_WEIGHT,
            "calibrate": options.CALIBRATE,
            "pretrained": options.PRETRAINED,
            "dim": options.DIM,
            "num_relations": options.NUM_RELATIONS,
            "key_dim": options.KEY_DIM,
            "geometry": options.GEOMETRY,
            "rank": options.RANK,
            "appearance": options.APPEARANCE,
            "safe_start": options.SAFE_START,
        }

    def portable_state(self) -> dict[str, Tensor]:
        """The weights that know no classes and no backbone."""
        local = set(self.network.local_parameters())
        return {
            name: value.detach() for name, value in self.named_parameters() if value not in local
        }

    def rescore(self, predictions: Predictions) -> Detections:
        with full_precision(predictions.scores):
            candidates, each = self._score_candidates(predictions, self.candidate_threshold)
            scores = self._combined(each, predictions)
            if self.calibration is not None:
                chance = self._calibrated_logits(scores).sigmoid() * (scores > 0)
                if isinstance(self.network, OverlapNetwork):
                    chance = self.network.rivals.capped(candidates._replace(scores=chance))
                scores = chance.maximum(TAIL * (chance / TAIL) ** (1 / TAIL_ROOT))
        return candidates._replace(scores=scores)

    def losses(self, predictions: list[Predictions], targets: list[Instances]) -> dict[str, Tensor]:
        # The paper skips classes with low scores only in testing.
        threshold = -1.0 if self.candidates_per_class else self.candidate_threshold
        with full_precision(predictions[0].scores):
            parts = [self._image_losses(p, t, threshold) for p, t in zip(predictions, targets)]
        duplicates, calibration, expected = torch.stack(parts).sum(dim=0)
        # Counting the expected detections too keeps the loss small while the head is untrained.
        scale = expected.detach().clamp(min=max(sum(map(len, targets)), 1))
        per_class = self.candidates_per_class * len(targets)
        losses = {"loss_duplicates": self.loss_weight * duplicates / (per_class or scale)}
        if self.calibration is not None:
            losses["loss_calibration"] = 0.1 * self.loss_weight * calibration / scale
        return losses

    def calibrate(self, predictions: list[Predictions], targets: list[Instances]) -> None:
        """Fit the calibration alone, to images that nothing else was trained on."""
        if self.calibration is None:
            return
        pairs = []
        with torch.no_grad():
            for image, target in zip(predictions, targets):
                image = image.to(self.calibration.device)
                found, each = self._score_candidates(image, self.candidate_threshold, len(target))
                found = found._replace(scores=self._combined(each, image))
                pairs.append((found.scores, _correct(found, target.to(each.device))))
        scores, correct = map(torch.cat, zip(*pairs))
        counted = scores > LOWEST_CALIBRATED
        parameter = self.calibration.requires_grad_()
        start = parameter.detach().clone()
        optimizer = torch.optim.LBFGS([parameter], max_iter=50, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            logits = self._calibrated_logits(scores[counted])
            value = F.binary_cross_entropy_with_logits(logits, correct[counted], reduction="sum")
            value = value + 2 * (parameter - start).square().sum()  # a few objects move it little
            (parameter.grad,) = torch.autograd.grad(value, parameter)
            return value

        optimizer.step(loss)

    def _score_candidates(
        self, predictions: Predictions, threshold: float, objects: int = 0
    ) -> tuple[Detections, Tensor]:
        """The candidates, and s0 * s1 for each of them and each IoU threshold."""
        if self.candidates_per_class:
            candidates = best_of_each_class(predictions, self.candidates_per_class, threshold)
        else:
            limit = max(self.detections_per_image, STOCK_LIMIT, crowd_limit(objects))
            budget = self.candidates_per_detection * limit
            candidates = best_of_image(predictions, budget, threshold)
        flat = candidates.ungrouped()
        if not torch.jit.is_tracing() and not len(flat.scores):
            # Zero, but from every parameter, as DDP requires.
            nothing = sum(parameter.sum() for parameter in self.network.parameters()) * 0
            return flat, flat.scores[:, None].expand(-1, len(self.iou_thresholds)) + nothing
        if isinstance(self.network, OverlapNetwork):
            rivals = self.network.rivals(candidates, predictions)
            logits = self.network(candidates, predictions, rivals)
        else:
            logits = self.network(candidates, predictions)
        s1 = logits.sigmoid().flatten(0, 1)
        return flat, flat.scores[:, None] * s1

    def _combined(self, each: Tensor, predictions: Predictions) -> Tensor:
        """One score (M,) from those for each IoU threshold (M, T): the paper's mean.

        A refined score holds the box's fit already. Counting it again in full would lower AP50,
        so there the loosest threshold gets half of the weight.
        """
        if predictions.iou is None:
            return each.mean(dim=1)
        loosest = self.iou_thresholds.index(min(self.iou_thresholds))
        return (each.mean(dim=1) * each[:, loosest]).sqrt()

    def _image_losses(
        self, predictions: Predictions, target: Instances, threshold: float
    ) -> Tensor:
        candidates, each = self._score_candidates(predictions, threshold, len(target))
        truth = target.gt_boxes.tensor, target.gt_classes
        wanted = duplicate_targets(candidates, *truth, constant(self.iou_thresholds, each))
        hit, miss = (each + EPSILON).log(), (1 - each + EPSILON).log()
        duplicates = -torch.where(wanted > 0, self.positive_weight * hit, miss).mean(dim=1).sum()
        final = self._combined(each.detach(), predictions)
        calibration = torch.zeros_like(duplicates)
        if self.calibration is not None:
            correct = _correct(candidates._replace(scores=final), target)
            logits = self._calibrated_logits(final)
            calibration = F.binary_cross_entropy_with_logits(logits, correct, reduction="sum")
        return torch.stack([duplicates, calibration, final.sum()])

    def _calibrated_logits(self, scores: Tensor) -> Tensor:
        assert self.calibration is not None
        logits = scores.clamp(min=1e-12).log() - (1 - scores + EPSILON).log()
        return self.calibration[0].exp() * logits + self.calibration[1]

    def _load_portable_weights(self) -> None:
        portable = torch.load(PORTABLE_NMS, map_location="cpu", weights_only=True)
        if self.calibration is None:
            del portable["calibration"]
        shapes = {name: value.shape for name, value in self.portable_state().items()}
        if shapes == {name: value.shape for name, value in portable.items()}:
            self.load_state_dict(portable, strict=False)


def _correct(found: Detections, target: Instances) -> Tensor:
    """(M,): 1 for each object's best-scored detection at CORRECT_IOU."""
    threshold = constant([CORRECT_IOU], found.scores)
    return duplicate_targets(found, target.gt_boxes.tensor, target.gt_classes, threshold)[:, 0]
