"""Scoring detections with Detectron2's COCO evaluator."""

import contextlib
import io
import logging
import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator
from detectron2.evaluation.coco_evaluation import COCOevalMaxDets
from detectron2.structures import Instances
from detectron2.utils import comm

from ..data.keypoints import oks_sigmas
from ..data.named_splits import Photos, Split, respelled
from ..errors import InputError
from ..inference.detector import Detector
from ..inference.torch_backend import TorchBackend
from ..modeling.crowds import STOCK_LIMIT, crowd_limit, room_for
from ..outputs.box_masks import coco_records
from ..outputs.console import progress
from .coverage import coverage, ground_truth, in_own_ids
from .matching import Matches, match

logger = logging.getLogger(__name__)

FIELDS = {"segm": "segmentation", "keypoints": "keypoints"}  # what each task needs labelled
Results = dict[str, dict[str, float]]


class Evaluator(COCOEvaluator):
    """Scores a model on a split's classes that it knows, matching them by name in any case.

    Args:
        trained: the photos that the model was trained on.
        distributed: whether all processes share the work.

    Attributes:
        split: the split, with only the classes that are scored.
        coverage: what is scored and what is not, for results.json.
        box_precision: COCOeval's for boxes, as (IoU, recall, class); None with no detections.
    """

    def __init__(
        self,
        cfg: CfgNode,
        split: Split,
        class_names: list[str],
        *,
        trained: Photos = frozenset(),
        distributed: bool = True,
    ) -> None:
        known = respelled(class_names, split.classes)
        # A registered Roboflow export may repeat a class's name as its parent category.
        shared = [name for name in dict.fromkeys(split.classes) if name in known]
        if not shared:
            raise InputError(
                f"The model and {split.label} have no class name in common.\n"
                f"  Model: {', '.join(class_names)}\n  Data: {', '.join(split.classes)}"
            )
        if not split.records:
            raise InputError(f"{split.label} has no images.")
        self.split, self._data_classes = split.with_classes(shared).for_scoring(), split.classes
        self._index = torch.tensor([shared.index(n) if n in shared else -1 for n in known])
        wanted = {"segm": cfg.MODEL.MASK_ON, "keypoints": cfg.MODEL.KEYPOINT_ON}
        labelled = [t for t in FIELDS if self.split.objects and self.split.has(FIELDS[t])]
        tasks = ["bbox", *(task for task in labelled if wanted[task])]
        sigmas = cfg.TEST.KEYPOINT_OKS_SIGMAS
        if "keypoints" in tasks:
            counts = cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS, len(split.keypoint_names or ())
            sigmas = oks_sigmas(sigmas, *counts, split.label)
        crowded = max(limit_of(record, cfg) for record in split.records)
        limit = max(cfg.TEST.DETECTIONS_PER_IMAGE, crowded, STOCK_LIMIT)
        self.coverage = coverage(split, self.split, known, trained, limit)
        super().__init__(
            self.split.register(),
            tasks=tasks,
            distributed=distributed,
            use_fast_impl=has_compiled_evaluator(),
            kpt_oks_sigmas=sigmas,
        )
        if limit > STOCK_LIMIT:
            # Detectron2 leaves its compiled evaluator unless the third limit is 100. COCOeval sorts
            # them, and then only its summary needs mending.
            self._max_dets_per_image = [1, limit, STOCK_LIMIT]
        self.results: Results = {}
        self.detections: dict[Any, list[dict[str, Any]]] = {}  # by image id; with COCO's fields
        self.box_precision: np.ndarray | None = None
        self._score_threshold = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST

    @property
    def lowest_score(self) -> float:
        """The score under which the model gave no detections."""
        scores = [d["score"] for found in self.detections.values() for d in found]
        return min([self._score_threshold, *scores])

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        """Take the detections of the split's classes, numbered as in the split."""
        for record, output in zip(inputs, outputs):
            found = output["instances"].to("cpu")
            found.pred_classes = self._index[found.pred_classes]
            instances = coco_records(found[found.pred_classes >= 0], record["image_id"])
            self._predictions.append({"image_id": record["image_id"], "instances": instances})

    def evaluate(self, img_ids: Any = None) -> Results:
        self.results = dict(super().evaluate(img_ids))
        return self.results

    def matches(self) -> Matches:
        """The boxes that were last scored, each with the object that it found."""
        return match(self.split, self.detections, self.coverage["max_detections"])

    def coco_results(self) -> list[dict[str, Any]]:
        """The detections that were last scored, as pycocotools loads them."""
        return in_own_ids(self.split, self._data_classes, self.detections)

    def coco_ground_truth(self) -> dict[str, Any]:
        """The labels that are scored, with the ids of `coco_results`."""
        return ground_truth(self.split, self._data_classes, self._metadata.json_file)

    def _eval_predictions(self, predictions: list[dict[str, Any]], img_ids: Any = None) -> None:
        self.detections = {
            image["image_id"]: [d | {"class": d["category_id"]} for d in image["instances"]]
            for image in predictions
        }
        super()._eval_predictions(predictions, img_ids)

    def _derive_coco_results(
        self, coco_eval: Any, iou_type: str, class_names: list[str] | None = None
    ) -> dict[str, float]:
        if coco_eval is not None and coco_eval.params.maxDets[-1] > STOCK_LIMIT:
            COCOevalMaxDets.summarize(coco_eval)
        results = super()._derive_coco_results(coco_eval, iou_type, class_names)
        if coco_eval is None:  # no detections at all is a score of 0, not an unknown one
            self.box_precision = None
            return dict.fromkeys(results, 0.0 if self.coverage["classes_scored"] else math.nan)
        if iou_type == "bbox":  # for all sizes, and with the most detections
            self.box_precision = coco_eval.eval["precision"][..., 0, -1]
        return results


def limit_of(record: dict[str, Any], cfg: CfgNode) -> int:
    """The detections that this image gets room for, or 0 if the config's limits hold for it."""
    return min(crowd_limit(len(record["annotations"])), cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE)


def score(
    evaluator: DatasetEvaluator, detections: Iterable[tuple[dict[str, Any], Instances]]
) -> Results:
    """The evaluator's dictionary for pairs of a record and its detections."""
    evaluator.reset()
    for record, found in detections:
        evaluator.process([record], [{"instances": found}])
    with contextlib.redirect_stdout(io.StringIO()):
        return dict(evaluator.evaluate() or {})


def score_detector(evaluator: DatasetEvaluator, detector: Detector, split: Split) -> Results:
    """As `score`, on a split's images. Each process detects on its share of them."""
    records = split.records
    if getattr(evaluator, "_distributed", True):  # as Detectron2's evaluators call it
        records = records[comm.get_rank() :: comm.get_world_size()]
    stream = _detect(detector, records, paste=not isinstance(evaluator, Evaluator))
    bar = progress(stream, total=len(records), desc=split.label, unit="image", leave=False)
    return score(evaluator, bar)


def _detect(
    detector: Detector, records: list[dict[str, Any]], *, paste: bool
) -> Iterator[tuple[dict[str, Any], Instances]]:
    """Each record with its detections. Only images with the same limit share a batch."""
    backend, limit = detector.backend, partial(limit_of, cfg=detector.cfg)
    for room, group in groupby(sorted(records, key=limit), limit):
        with contextlib.ExitStack() as stack:
            if isinstance(backend, TorchBackend):  # an exported graph has fixed limits
                stack.enter_context(room_for(backend.model, room))
            for record, _, found in detector.stream(group, lambda r: r["file_name"], paste=paste):
                yield record, found


def box_ap(results: Results) -> float:
    ap = results.get("bbox", {}).get("AP", math.nan)
    return ap if math.isfinite(ap) else 0.0


def summary(results: Results) -> str:
    """Each task's AP, AP50 and AP75 on one line."""

    def scores(values: dict[str, float]) -> str:
        if math.isnan(values.get("AP", 0.0)):
            return "has no AP, for lack of objects or detections"
        keys = (key for key in ("AP", "AP50", "AP75") if key in values)
        return ", ".join(f"{key} {values[key]:.1f}" for key in keys)

    tasks = ((task, values) for task, values in results.items() if isinstance(values, dict))
    return "; ".join(f"{task} {scores(values)}" for task, values in tasks)


def has_compiled_evaluator() -> bool:
    try:
        from detectron2 import _C
    except ImportError:
        return False
    return hasattr(_C, "COCOevalEvaluateImages")
