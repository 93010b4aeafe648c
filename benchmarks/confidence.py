"""Whether scores mean what they say: python -m benchmarks.confidence --data DIR --weights FILE

On a dataset's test split, it counts the objects with two classes above 0.5, and how often
detections in each range of scores are right.
"""

import argparse

import torch
from detectron2.structures import BoxMode

from relation_rcnn import Detector
from relation_rcnn.data import load_dataset, read_image
from relation_rcnn.layers.boxes import pairwise_iou
from relation_rcnn.layers.nms.targets import duplicate_targets
from relation_rcnn.layers.predictions import Detections

from .timing import header, row

IOU, SCORE = 0.5, 0.5
RANGES = (0.1, 0.3), (0.3, 0.5), (0.5, 0.7), (0.7, 0.9), (0.9, 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--weights", required=True)
    args = parser.parse_args()
    detector, dataset = Detector(args.weights), load_dataset(args.data)
    objects, ambiguous, judged = 0, 0, []
    for record in dataset.splits["test"]:
        labels = record["annotations"]
        corners = [BoxMode.convert(a["bbox"], BoxMode.XYWH_ABS, BoxMode.XYXY_ABS) for a in labels]
        truth = torch.tensor(corners).reshape(-1, 4).float()
        classes = torch.tensor([a["category_id"] for a in labels])
        output = detector(read_image(record["file_name"]))["instances"].to("cpu")
        found = Detections(output.pred_boxes.tensor, output.scores, *[output.pred_classes] * 2)
        right = duplicate_targets(found, truth, classes, torch.tensor([IOU]))[:, 0]
        judged.append(torch.stack([found.scores, right], dim=1))
        confident = found.take(found.scores > SCORE)
        on_object = pairwise_iou(truth, confident.boxes) > IOU
        ambiguous += sum(len(confident.classes[each].unique()) > 1 for each in on_object)
        objects += len(truth)
    print(f"Objects with two classes above {SCORE}: {ambiguous} of {objects}")
    scores, right = torch.cat(judged).T
    header("Scores", "Detections", "Mean score", "Share that is right")
    for low, high in RANGES:
        chosen = (scores > low) & (scores <= high)
        if not chosen.any():
            continue
        means = (f"{values[chosen].mean():.2f}" for values in (scores, right))
        row(f"{low} to {high}", int(chosen.sum()), *means)


if __name__ == "__main__":
    main()
