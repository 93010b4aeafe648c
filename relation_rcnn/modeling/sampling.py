"""Labelling all of an image's proposals, and choosing the ones that the loss sees."""

import torch
import torch.nn.functional as F
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances, pairwise_iou
from fvcore.nn import smooth_l1_loss
from torch import Tensor

IGNORED = -1


@torch.no_grad()
def label_proposals(
    boxes: Tensor, target: Instances, matcher: Matcher, num_classes: int
) -> Instances:
    """Proposals with `gt_classes`, and with `gt_index` and `gt_boxes` for the object matched."""
    labelled = Instances(target.image_size, proposal_boxes=Boxes(boxes))
    if not len(target):
        labelled.gt_classes = boxes.new_full((len(boxes),), num_classes, dtype=torch.long)
        labelled.gt_index, labelled.gt_boxes = torch.zeros_like(labelled.gt_classes), Boxes(boxes)
        return labelled
    if len(boxes):
        index, label = matcher(pairwise_iou(target.gt_boxes, labelled.proposal_boxes))
    else:
        index = label = boxes.new_zeros(0, dtype=torch.long)
    classes = target.gt_classes[index].masked_fill(label == 0, num_classes)
    labelled.gt_classes = classes.masked_fill(label == IGNORED, IGNORED)
    labelled.gt_index, labelled.gt_boxes = index, target.gt_boxes[index]
    return labelled


def attach_targets(sample: Instances, target: Instances) -> None:
    """Give the sampled proposals their objects' other fields, such as masks and keypoints."""
    if len(target):
        for name, value in target.get_fields().items():
            if name.startswith("gt_") and not sample.has(name):
                sample.set(name, value[sample.gt_index])


@torch.no_grad()
def hardest(
    predictor: FastRCNNOutputLayers, logits: Tensor, deltas: Tensor, labelled: Instances, count: int
) -> Tensor:
    """OHEM: the indices of the `count` proposals with the highest class and box loss."""
    classes = labelled.gt_classes
    loss = F.cross_entropy(logits, classes, reduction="none", ignore_index=IGNORED)
    objects = ((classes != IGNORED) & (classes < predictor.num_classes)).nonzero()[:, 0]
    wanted = predictor.box2box_transform.get_deltas(
        labelled.proposal_boxes.tensor[objects], labelled.gt_boxes.tensor[objects]
    )
    deltas = deltas.unflatten(1, (deltas.shape[1] // 4, 4))
    predicted = deltas[objects, classes[objects].clamp(max=deltas.shape[1] - 1)]
    loss[objects] += smooth_l1_loss(predicted, wanted, predictor.smooth_l1_beta).sum(dim=1)
    order = loss.argsort(descending=True)
    return order[classes[order] != IGNORED][:count]
