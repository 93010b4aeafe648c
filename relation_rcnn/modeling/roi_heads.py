"""ROI heads that show the box head all of an image's proposals, and plug in a post-processor.

Shapes: N proposals of one image, K classes. In training, ground-truth boxes follow the N.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads, _ScaleGradient
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..errors import InputError
from ..layers.constants import constant
from ..layers.float32 import at_least_float32, full_precision
from ..layers.nms.rivals import Rivals
from ..layers.predictions import Detections, Predictions
from ..layers.proposal_filter import ProposalFilter
from .box_head import RelationBoxHead
from .crowds import PROPOSALS_PER_DETECTION, crowd_limit
from .deformable_pooler import DeformableROIPooler
from .guard import refuse_rotated
from .postprocessing import PostProcessor, build_postprocessor
from .refiner import BoxRefiner, ImageFeatures
from .res5 import c4_parts, is_c4
from .sampling import attach_targets, hardest, label_proposals


class Stage(NamedTuple):
    head: nn.Module
    predictor: FastRCNNOutputLayers
    matcher: Matcher


class StageOutput(NamedTuple):
    """One stage's work on one image."""

    proposals: Tensor
    features: Tensor
    logits: Tensor
    deltas: Tensor
    boxes: Tensor  # regressed and clipped: (N, K or 1, 4)
    scores: Tensor
    corner: Tensor


@ROI_HEADS_REGISTRY.register()
class RelationROIHeads(StandardROIHeads):
    """`StandardROIHeads` for any box head with any post-processor.

    In training as in testing, the box head sees the RPN's best proposals, whatever their labels.
    Only the loss is sampled. Ground-truth boxes added in training are never keys or candidates.
    Under a C4 config, they take the place of `Res5ROIHeads`.
    """

    runs_relation_parts = True

    @configurable
    def __init__(
        self,
        *,
        postprocessor: PostProcessor,
        refiner: BoxRefiner | None = None,
        proposal_filter: ProposalFilter | None = None,
        loss_sampling: str = "random",
        max_proposals: int | None = None,
        res5: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            postprocessor: turns the scored boxes into detections. A threshold or limit that it was
                not given is the box predictor's.
            refiner: corrects the boxes before that. Training the detector undoes its fit.
            proposal_filter: drops sure background before the box head, in testing. Training
                undoes its fit too.
            loss_sampling: "random", as in stock Detectron2, or "ohem".
            max_proposals: the number of proposals in testing; training keeps no more, unless the
                image is crowded.
            res5: in a C4 model, what runs on each pooled region, for the box and the mask head.
        """
        super().__init__(**kwargs)
        if loss_sampling not in ("random", "ohem"):
            raise InputError(f"LOSS_SAMPLING is {loss_sampling!r}; it must be 'random' or 'ohem'.")
        self.res5 = res5
        if res5 is not None and self.mask_on:
            self.mask_pooler = self._pool
        postprocessor.take_defaults(self.stages[-1].predictor)
        self.proposal_filter = proposal_filter
        self.refiner = refiner
        self.postprocessor = postprocessor
        self.loss_sampling = loss_sampling
        self.max_proposals = max_proposals

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        precomputed = cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
        generated = cfg.MODEL.RPN.POST_NMS_TOPK_TEST
        refuse_rotated(cfg)
        parts = super().from_config(cfg, input_shape)
        if cfg.MODEL.ROI_BOX_HEAD.get("DEFORMABLE_POOLING"):
            parts["box_pooler"] = DeformableROIPooler(cfg, input_shape)
        last_head = parts["box_heads"][-1] if "box_heads" in parts else parts["box_head"]
        return parts | {
            "postprocessor": build_postprocessor(cfg, feature_dim(last_head)),
            "refiner": BoxRefiner(cfg, input_shape) if cfg.MODEL.REFINER.ENABLED else None,
            "proposal_filter": ProposalFilter() if cfg.MODEL.ROI_HEADS.FILTER_PROPOSALS else None,
            "loss_sampling": cfg.MODEL.RELATION.LOSS_SAMPLING,
            "max_proposals": precomputed if cfg.MODEL.LOAD_PROPOSALS else generated,
        }

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return (c4_parts if is_c4(cfg) else super()._init_box_head)(cfg, input_shape)

    @classmethod
    def _init_mask_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return {} if is_c4(cfg) else super()._init_mask_head(cfg, input_shape)

    @property
    def stages(self) -> list[Stage]:
        return [Stage(self.box_head, self.box_predictor, self.proposal_matcher)]

    def forward(
        self,
        images: ImageList | None,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if self.training:
            assert targets, "'targets' is required in training"
            if next(self.box_predictor.parameters()).requires_grad:
                self._undo_fits()
            return self._losses(features, proposals, targets)
        refined = self.refine(images, features, self.predict(features, proposals))
        instances = [
            to_instances(self.postprocessor(predictions), image.image_size)
            for predictions, image in zip(refined, proposals)
        ]
        return self.forward_with_given_boxes(features, instances), {}

    def predict(self, features: dict[str, Tensor], proposals: list[Instances]) -> list[Predictions]:
        """Each image's scored boxes, as the box head gives them."""
        boxes, logits = zip(*map(self._filtered, proposals))
        sizes = [image.image_size for image in proposals]
        outputs = self._run_stages(features, list(boxes), sizes, [None] * len(boxes))
        return [
            _predictions(stages, None)._replace(objectness=objectness)
            for stages, objectness in zip(zip(*outputs), logits)
        ]

    def refine(
        self, images: ImageList | None, features: dict[str, Tensor], predictions: list[Predictions]
    ) -> list[Predictions]:
        """Each image's scored boxes after the refiner, if there is one and it is fitted."""
        if self.refiner is None or not self.refiner.fitted:
            return predictions
        return [
            self.refiner(each, self.image_features(images, features, index))
            for index, each in enumerate(predictions)
        ]

    def image_features(
        self, images: ImageList, features: dict[str, Tensor], index: int = 0
    ) -> ImageFeatures:
        """What a refiner sees of one image of a batch."""
        batches = [images.tensor, *(features[name] for name in self.box_in_features)]
        if len(images) > 1:  # in an exported graph, a slice is a copy
            batches = [batch[index : index + 1] for batch in batches]
        return ImageFeatures(batches[0], batches[1:])

    def _undo_fits(self) -> None:
        """What was fitted to the frozen detector does not hold once that trains."""
        if self.refiner is not None:
            self.refiner.fitted.zero_()
        if self.proposal_filter is not None:
            self.proposal_filter.threshold.zero_()
        for module in self.postprocessor.modules():
            if isinstance(module, Rivals):
                module.reset()

    def _filtered(self, proposals: Instances) -> tuple[Tensor, Tensor | None]:
        """The boxes that the box head looks at, and their objectness logits if they have any."""
        boxes = proposals.proposal_boxes.tensor
        logits = proposals.get_fields().get("objectness_logits")
        if logits is None or self.proposal_filter is None or not self.proposal_filter.threshold:
            return boxes, logits
        rows = self.proposal_filter(logits)
        return boxes[rows], logits[rows]

    def _pool(self, maps: list[Tensor], boxes: list[Boxes]) -> Tensor:
        x = self.box_pooler(maps, boxes)
        return x if self.res5 is None else self.res5(x)

    def _run_stages(
        self,
        features: dict[str, Tensor],
        boxes: list[Tensor],
        sizes: list[tuple[int, int]],
        num_keys: Sequence[int | None],
    ) -> list[list[StageOutput]]:
        maps = [features[name] for name in self.box_in_features]
        stages = self.stages
        outputs = []
        for head, predictor, _ in stages:
            x = self._pool(maps, [Boxes(b) for b in boxes])
            if self.training and len(stages) > 1:
                x = _ScaleGradient.apply(x, 1 / len(stages))
            x = head(x, boxes, num_keys) if isinstance(head, RelationBoxHead) else head(x)
            images = x.split([b.shape[0] for b in boxes]) if len(boxes) > 1 else [x]
            outputs.append([_decode(predictor, *image) for image in zip(images, boxes, sizes)])
            boxes = [image.boxes[:, 0] for image in outputs[-1]]
        return outputs

    def _losses(
        self, features: dict[str, Tensor], proposals: list[Instances], targets: list[Instances]
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        boxes = [image.proposal_boxes.tensor for image in proposals]
        if self.max_proposals is not None:
            needed = [PROPOSALS_PER_DETECTION * crowd_limit(len(target)) for target in targets]
            boxes = [b[: max(self.max_proposals, count)] for b, count in zip(boxes, needed)]
        num_keys = [len(b) for b in boxes]
        if self.proposal_append_gt:
            boxes = [torch.cat([b, target.gt_boxes.tensor]) for b, target in zip(boxes, targets)]
        sizes = [image.image_size for image in proposals]
        outputs = self._run_stages(features, boxes, sizes, num_keys)

        losses: dict[str, Tensor] = {}
        samples = []
        for index, (stage, output) in enumerate(zip(self.stages, outputs)):
            suffix = f"stage{index}" if len(outputs) > 1 else ""
            with get_event_storage().name_scope(suffix) if suffix else nullcontext():
                sample, stage_losses = self._stage_losses(stage, output, targets)
            samples.append(sample)
            losses |= {f"{name}_{suffix}".rstrip("_"): v for name, v in stage_losses.items()}

        predictions = [_predictions(*image) for image in zip(zip(*outputs), num_keys)]
        losses |= self.postprocessor.losses(predictions, targets)
        for image, target in zip(samples[0], targets):
            attach_targets(image, target)
        losses |= self._forward_mask(features, samples[0])
        losses |= self._forward_keypoint(features, samples[0])
        return samples[0], losses

    def _stage_losses(
        self, stage: Stage, outputs: list[StageOutput], targets: list[Instances]
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        samples, logits, deltas = [], [], []
        count = self.batch_size_per_image
        for output, target in zip(outputs, targets):
            labelled = label_proposals(output.proposals, target, stage.matcher, self.num_classes)
            if self.loss_sampling == "ohem":
                chosen = hardest(stage.predictor, output.logits, output.deltas, labelled, count)
            else:
                args = count, self.positive_fraction, self.num_classes
                chosen = torch.cat(subsample_labels(labelled.gt_classes, *args))
            samples.append(labelled[chosen])
            logits.append(output.logits[chosen])
            deltas.append(output.deltas[chosen])
        sampled = torch.cat(logits), torch.cat(deltas)
        if not len(sampled[0]):  # still reaches every parameter, as DDP requires
            return samples, {"loss_cls": sampled[0].sum(), "loss_box_reg": sampled[1].sum()}
        losses = stage.predictor.losses(sampled, samples)
        if self.train_on_pred_boxes:
            with torch.no_grad():
                regressed = stage.predictor.predict_boxes_for_gt_classes(sampled, samples)
            for sample, boxes in zip(samples, regressed):
                sample.proposal_boxes = Boxes(boxes)
        return samples, losses


@ROI_HEADS_REGISTRY.register()
class RelationCascadeROIHeads(RelationROIHeads, CascadeROIHeads):
    """Cascade R-CNN: `RelationROIHeads` with several stages, whose scores are averaged."""

    @property
    def stages(self) -> list[Stage]:
        return [Stage(*s) for s in zip(self.box_head, self.box_predictor, self.proposal_matchers)]


def feature_dim(box_head: nn.Module) -> int:
    """The length of the feature that a box head gives for each proposal."""
    shape: Any = box_head.output_shape
    return math.prod(side or 1 for side in (shape.channels, shape.height, shape.width))


def predict_boxes(model: GeneralizedRCNN, image: dict[str, Any] | ImageList) -> Predictions:
    """Run a model with these heads on one input, up to its post-processor."""
    images, features, predictions = run_box_head(model, image)
    return model.roi_heads.refine(images, features, [predictions])[0]


def run_box_head(
    model: GeneralizedRCNN, image: dict[str, Any] | ImageList
) -> tuple[ImageList, dict[str, Tensor], Predictions]:
    """One input as a normalised batch, its maps, and its predictions before the refiner."""
    images = image if isinstance(image, ImageList) else model.preprocess_image([image])
    features = model.backbone(images.tensor)
    proposals, _ = model.proposal_generator(images, features)
    return images, features, model.roi_heads.predict(features, proposals)[0]


def to_instances(detections: Detections, image_size: tuple[int, int]) -> Instances:
    return Instances(
        image_size,
        pred_boxes=Boxes(detections.boxes.clone()),  # Detectron2 rescales them in place
        scores=detections.scores,
        pred_classes=detections.classes,
    )


def _decode(
    predictor: FastRCNNOutputLayers, x: Tensor, proposals: Tensor, size: tuple[int, int]
) -> StageOutput:
    with full_precision(x):
        x = at_least_float32(x.flatten(1))
        logits, deltas = predictor(x)
        if torch.jit.is_tracing():  # it splits by the number of proposals, which a trace would fix
            scores = predictor.predict_probs((logits[None], deltas), [[None]])[0][0]
        else:
            image = [Instances(size, proposal_boxes=Boxes(proposals))]
            (scores,) = predictor.predict_probs((logits, deltas), image)
        # Exporting `unflatten` would fix that number too.
        per_class = deltas.detach().reshape(-1, deltas.shape[1] // 4, 4)
        boxes = predictor.box2box_transform.apply_deltas(
            per_class.flatten(0, 1), proposals[:, None].expand_as(per_class).flatten(0, 1)
        )
    corner = constant([size[1], size[0]], boxes)
    boxes = boxes.view_as(per_class).clamp(min=0).minimum(torch.cat([corner, corner]))
    return StageOutput(proposals, x, logits, deltas, boxes, scores[:, :-1], corner)


def _predictions(stages: Sequence[StageOutput], count: int | None) -> Predictions:
    """One image's first `count` rows. A row that is not finite scores 0, and so is dropped."""
    last = stages[-1]
    scores = torch.stack([stage.scores for stage in stages]).mean(dim=0)
    finite = (last.boxes.sum(dim=(1, 2)) + scores.sum(dim=1)).isfinite()[:, None]
    whole = Predictions(
        torch.where(finite[..., None], last.boxes, 0.0),
        torch.where(finite, scores, 0.0),
        torch.where(finite, last.features, 0.0),
        last.proposals,
        last.corner,
    )
    return whole.take(slice(count))
