"""AP, time and memory on large images: python -m benchmarks.tiles --data DIR

The photos of a split are packed into mosaics, which are scored whole, on tiles, and with SAHI (if
it is installed) around the same model. With --growth, one mosaic is repeated up to 100 megapixels.
Each row runs in a process of its own, and its memory is the peak above that of the loaded model.
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from relation_rcnn import Detector
from relation_rcnn.data import load_dataset, read_image
from relation_rcnn.inference.tiles.tile_sides import trained_side

from .mosaics import Record, mosaics, some_photos
from .timing import hardware, header, row

MOST_DETECTIONS = 10_000  # of a class in an image, so that a mosaic's are all scored
SIDES = 2500, 5000, 10_000


def ours(detector: Detector, image: np.ndarray) -> np.ndarray:
    """A row for each detection: x, y, width, height, score and class."""
    found = detector(image)["instances"].to("cpu")
    boxes = found.pred_boxes.tensor.numpy()
    return np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2], found.scores, found.pred_classes]


def sliced(detector: Detector, image: np.ndarray, overlap: float, side: int) -> np.ndarray:
    """As `ours`, through SAHI. At so low a threshold, it chooses NMS to merge the slices."""
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Model(DetectionModel):
        def set_model(self, model: Detector, **options: Any) -> None:
            self.model = model

        def perform_inference(self, image: np.ndarray) -> None:
            self._original_predictions = ours(self.model, image).tolist()

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any = None, full_shape_list: Any = None
        ) -> None:
            shift, shape = (np.ravel(v).tolist() for v in (shift_amount_list, full_shape_list))
            place = {"shift_amount": shift, "full_shape": shape}
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction([x, y, x + w, y + h], int(kind), "", score=score, **place)
                    for x, y, w, h, score, kind in self._original_predictions
                ]
            ]

    threshold = detector.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
    model = Model(model=detector, confidence_threshold=threshold, device="cpu")
    result = get_sliced_prediction(image, model, side, side, overlap, overlap, verbose=0)
    found = result.object_prediction_list
    rows = [[*each.bbox.to_xywh(), each.score.value, each.category.id] for each in found]
    return np.reshape(rows, (-1, 6))


def average_precision(records: list[Record], found: list[np.ndarray]) -> tuple[float, float]:
    """COCO's AP and AP50."""
    labels = [a | {"image_id": i} for i, r in enumerate(records) for a in r["annotations"]]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(records))],
        "categories": [{"id": kind} for kind in {label["category_id"] for label in labels}],
        "annotations": [{"iscrowd": 0} | a | {"id": i, "area": 1} for i, a in enumerate(labels, 1)],
    }
    rows = np.concatenate([np.insert(each, 0, index, axis=1) for index, each in enumerate(found)])
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(rows), "bbox")
        scorer.params.maxDets, scorer.params.areaRng = [MOST_DETECTIONS], [[0, np.inf]]
        scorer.evaluate()
        scorer.accumulate()
    precision = 100 * scorer.eval["precision"]
    return precision.mean(), precision[0].mean()


def measure(
    weights: str | None, tile: int, method: Callable[..., np.ndarray], files: Iterable[str]
) -> tuple[list[np.ndarray], float, str]:
    """The detections in each file, the seconds that they took, and the peak in MB."""
    detector = Detector(weights, tile=tile)
    method(detector, np.zeros((500, 500, 3), np.uint8))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, found, seconds = _memory("VmRSS"), [], 0.0
    for name in files:
        image = np.load(name) if name.endswith(".npy") else read_image(name)
        start = time.perf_counter()
        found.append(method(detector, image))
        seconds += time.perf_counter() - start
        del image
    return found, seconds, f"{_memory('VmHWM') - before:.0f}"


def _memory(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def apart(*args: Any) -> tuple[list[np.ndarray], float, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="its classes must be in the model's order")
    parser.add_argument("--split", default="test")
    parser.add_argument("--photos", type=int, help="take only this many, at random")
    parser.add_argument("--weights")
    parser.add_argument("--side", type=int, help="default: the scale that the model was trained at")
    parser.add_argument("--sahi", type=float, nargs="*", default=[0.2, 0.5], metavar="OVERLAP")
    parser.add_argument("--growth", action="store_true")
    args = parser.parse_args()
    photos = some_photos(load_dataset(args.data).splits[args.split], args.photos)
    side = args.side or trained_side(Detector(args.weights).cfg.INPUT)
    methods = {"Whole": (0, ours), "Tiles": (side, ours)}
    for overlap in args.sahi if find_spec("sahi") else ():
        methods[f"SAHI, overlap {overlap}"] = 0, partial(sliced, overlap=overlap, side=side)
    images, records = zip(*mosaics(photos))
    print(f"{hardware()}. {len(photos)} photos in {len(images)} mosaics; tiles of {side} pixels.")
    with TemporaryDirectory() as folder:
        if args.growth:
            header("Method", "Megapixels", "Image, MB", "Seconds", "Peak, MB")
            for length in SIDES:
                name, wrapped = f"{folder}/large.npy", np.arange(length)
                np.save(name, images[0].take(wrapped, 0, mode="wrap").take(wrapped, 1, mode="wrap"))
                for title, method in methods.items():
                    _, seconds, peak = apart(args.weights, *method, [name])
                    row(title, length**2 / 1e6, 3 * length**2 / 1e6, f"{seconds:.1f}", peak)
            return
        files = [f"{folder}/{index}.npy" for index in range(len(images))]
        for name, image in zip(files, images):
            np.save(name, image)
        runs = {"The photos themselves": (photos, 0, ours, [p["file_name"] for p in photos])}
        runs |= {title: (list(records), *method, files) for title, method in methods.items()}
        header("Method", "AP", "AP50", "Share of the photos' AP", "Seconds a mosaic", "Peak, MB")
        own = 0.0
        for title, (labelled, *run) in runs.items():
            found, seconds, peak = apart(args.weights, *run)
            ap, ap50 = average_precision(labelled, found)
            own, each = own or ap, seconds / len(images)
            row(title, f"{ap:.1f}", f"{ap50:.1f}", f"{ap / own:.1%}", f"{each:.1f}", peak)


if __name__ == "__main__":
    main()
