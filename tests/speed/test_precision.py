import pytest
import torch
from support import config

from relation_rcnn.speed import choose_precision

CARDS = {
    torch.float32: {
        "NVIDIA GeForce GTX 1080 Ti": (6, 1),
        "NVIDIA GeForce GTX 1650": (7, 5),
        "GeForce GTX 1660 SUPER": (7, 5),
        "NVIDIA GeForce MX450": (7, 5),
        "Quadro T2000 with Max-Q Design": (7, 5),
        "NVIDIA T400 4GB": (7, 5),
        "NVIDIA T1200 Laptop GPU": (7, 5),
    },
    torch.float16: {
        "Tesla V100-SXM2-16GB": (7, 0),
        "Tesla T4": (7, 5),
        "NVIDIA GeForce RTX 2080 Ti": (7, 5),
        "Quadro RTX 4000": (7, 5),
    },
    torch.bfloat16: {"NVIDIA A100-SXM4-40GB": (8, 0), "NVIDIA GeForce RTX 5090": (12, 0)},
}


@pytest.mark.parametrize("precision", CARDS, ids=str)
def test_each_card_gets_its_precision_unless_one_is_set(monkeypatch, precision):
    auto, fixed = (
        config({"MODEL.DEVICE": "cuda", "MODEL.PRECISION": p}) for p in ("auto", "float16")
    )
    for name, capability in CARDS[precision].items():
        monkeypatch.setattr("torch.cuda.get_device_name", lambda _, name=name: name)
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda _, own=capability: own)
        assert (choose_precision(auto), choose_precision(fixed)) == (precision, torch.float16), name
