"""The box head learns which of five objects differs from the rest, which none shows alone."""

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from support import random_boxes

from relation_rcnn.modeling import RelationBoxHead

ODD = torch.tensor([1, 0, 0, 0, 0])


def pooled_objects():
    """Four with one colour and one with another, in two weak channels beside six noisy ones."""
    colours = F.normalize(torch.randn(2, 2), dim=1)[ODD]
    return torch.cat([0.3 * colours, 1 + 0.3 * torch.randn(5, 6)], dim=1)[..., None, None]


@pytest.mark.parametrize("contrast, lowest, highest", [(True, 0.7, 1.0), (False, 0.0, 0.45)])
def test_the_odd_one_out_is_learned_only_with_contrast(contrast, lowest, highest):
    torch.manual_seed(0)
    options = {"conv_dims": [], "fc_dims": [32, 32], "num_relations": 4, "key_dim": 8}
    shape = ShapeSpec(channels=8, height=1, width=1)
    head = RelationBoxHead(shape, **options, num_modules=(1, 0), contrast=contrast)
    classifier = torch.nn.Linear(32, 1)
    optimizer = torch.optim.AdamW([*head.parameters(), *classifier.parameters()], 5e-3, fused=True)
    right = []
    for step in range(500):
        logits = classifier(head(pooled_objects(), [random_boxes(5, step)], [None]))[:, 0]
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits, ODD.float()).backward()
        optimizer.step()
        right.append(logits[0] > logits[1:].max())
    assert lowest <= torch.tensor(right[-100:]).float().mean() <= highest
