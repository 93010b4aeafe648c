"""The post-processor registry, and the two post-processors that learn nothing."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.structures import Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn
from torchvision.ops import batched_nms

from ..errors import InputError
from ..layers.candidates import best_of_each_class
from ..layers.nms.soft_nms import soft_nms
from ..layers.predictions import Detections, Predictions

POSTPROCESSOR_REGISTRY = Registry("POSTPROCESSOR")
POSTPROCESSOR_REGISTRY.__doc__ = "Holds `PostProcessor` classes, which are called with `cls(cfg)`."
# What `FastRCNNOutputLayers` calls each setting.
PREDICTOR_NAMES = {
    "score_threshold": "test_score_thresh",
    "detections_per_image": "test_topk_per_image",
    "iou_threshold": "test_nms_thresh",
}


def build_postprocessor(cfg: CfgNode, feature_dim: int | None = None) -> "PostProcessor":
    """`feature_dim` is the width of the box head's output; by default, the config tells."""
    name = cfg.MODEL.POSTPROCESSOR.NAME
    if name not in POSTPROCESSOR_REGISTRY:
        names = ", ".join(key for key, _ in POSTPROCESSOR_REGISTRY)
        raise InputError(f"MODEL.POSTPROCESSOR.NAME is {name!r}; it must be one of {names}.")
    kind = POSTPROCESSOR_REGISTRY.get(name)
    return kind(cfg, feature_dim=feature_dim) if feature_dim and kind.reads_features else kind(cfg)


class PostProcessor(nn.Module):
    """Turns one image's box-head predictions into detections. Subclasses define `rescore`.

    Args:
        score_threshold: on the final scores. Default: 0.05, or in ROI heads their box predictor's
            `test_score_thresh`.
        detections_per_image: the most that are kept. Default: 100, or in ROI heads their box
            predictor's `test_topk_per_image`.
    """

    starts_safely = True  # whether it works when a checkpoint has none of its weights
    reads_features = False  # whether its constructor takes the box head's `feature_dim`

    def __init__(
        self, *, score_threshold: float | None = None, detections_per_image: int | None = None
    ) -> None:
        super().__init__()
        self._defaults: dict[str, float] = {}  # of the settings that it was not given
        self.score_threshold: float = self._option("score_threshold", score_threshold, 0.05)
        self.detections_per_image: int = self._option(
            "detections_per_image", detections_per_image, 100
        )

    def take_defaults(self, predictor: nn.Module) -> None:
        """Take from a stock box predictor each of the settings that this was not given."""
        for name, default in self._defaults.items():
            if getattr(self, name) == default:
                setattr(self, name, getattr(predictor, PREDICTOR_NAMES[name], default))

    def _option(self, name: str, given: Any, default: float) -> Any:
        if given is None:
            self._defaults[name] = default
        return default if given is None else given

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "score_threshold": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
            "detections_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    def rescore(self, predictions: Predictions) -> Detections:
        """Boxes with their final scores, in any order."""
        raise NotImplementedError

    def losses(self, predictions: list[Predictions], targets: list[Instances]) -> dict[str, Tensor]:
        return {}

    def forward(self, predictions: Predictions) -> Detections:
        """The best detections above the score threshold, best first."""
        found = self.rescore(predictions)
        found = found.take(found.scores > self.score_threshold)
        order = found.scores.argsort(descending=True)
        limit = self.detections_per_image
        return found.take(order[:limit] if limit >= 0 else order)


@POSTPROCESSOR_REGISTRY.register()
class NMS(PostProcessor):
    """Greedy NMS in each class, as in stock Detectron2."""

    @configurable
    def __init__(self, *, iou_threshold: float | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.iou_threshold = self._option("iou_threshold", iou_threshold, 0.5)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {"iou_threshold": cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST}

    def rescore(self, predictions: Predictions) -> Detections:
        rows, classes = (predictions.scores > self.score_threshold).nonzero(as_tuple=True)
        found = predictions.at(rows, classes)
        # Detectron2's wrapper of this branches on the number of boxes, which a trace would fix.
        kept = batched_nms(found.boxes.float(), found.scores, classes, self.iou_threshold)
        return found.take(kept)


@POSTPROCESSOR_REGISTRY.register()
class SoftNMS(PostProcessor):
    """Gaussian or linear Soft-NMS. Only the linear form uses `iou_threshold`."""

    @configurable
    def __init__(
        self,
        *,
        method: str = "gaussian",
        sigma: float = 0.5,
        iou_threshold: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if method not in ("gaussian", "linear"):
            raise InputError(f"SOFT_NMS.METHOD is {method!r}; it must be 'gaussian' or 'linear'.")
        if sigma <= 0:
            raise InputError(f"SOFT_NMS.SIGMA is {sigma}; it must be above 0.")
        self.method = method
        self.sigma = sigma
        self.iou_threshold = self._option("iou_threshold", iou_threshold, 0.5)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {
            "method": cfg.MODEL.POSTPROCESSOR.SOFT_NMS.METHOD,
            "sigma": cfg.MODEL.POSTPROCESSOR.SOFT_NMS.SIGMA,
            "iou_threshold": cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST,
        }

    def rescore(self, predictions: Predictions) -> Detections:
        fullest = int((predictions.scores > self.score_threshold).sum(dim=0).max())
        found = best_of_each_class(predictions, fullest, self.score_threshold)
        limit = self.detections_per_image
        scores = soft_nms(
            found.boxes,
            found.scores,
            linear=self.method == "linear",
            sigma=self.sigma,
            iou_threshold=self.iou_threshold,
            score_threshold=self.score_threshold,
            limit=limit if limit >= 0 else found.scores.numel(),
        )
        return found._replace(scores=scores).ungrouped()
