"""What the commands import. An ONNX file runs with no PyTorch, and gives the same files."""

import json
import os
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch
from detectron2.modeling import build_model
from support import ROOT, config, run, seeded_model

from relation_rcnn import Detector
from relation_rcnn.checkpoints.building import load_model
from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.inference.exported.threads import thread_count

STORED = ROOT / "tests/checkpoints/format_1"
UNINSTALLED = "import sys; sys.modules.update(torch=None, detectron2=None)"


def python(code, *words):
    """Runs `code` in a new process. Returns the packages that it imported, and its errors."""
    code = f"{UNINSTALLED}\n{code}\nprint(*(name for name, m in sys.modules.items() if m))"
    command = [sys.executable, "-c", code, *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split()), done.stderr


def command(*words, status=0):
    code = f"from relation_rcnn.cli import main; assert main(sys.argv[1:]) == {status}"
    return python(code, *words)


def results(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def with_shapes(tmp_path_factory):
    """A file that gives the same boxes, masks and keypoints for any image."""
    rng, stored = np.random.default_rng(0), onnx.load(STORED / "model.onnx")
    outputs = {
        "boxes": np.float32([[2, 3, 30.5, 28], [20, 10.2, 40, 40], [0, 0, 9, 9]]),
        "scores": np.float32([0.9, 0.7, 0.2]),
        "classes": np.int64([1, 0, 1]),
        "masks": rng.random((3, 7, 7), np.float32),
        "keypoints": rng.random((3, 5, 3), np.float32) * np.float32([40, 40, 0.1]),
    }
    tensors = [onnx.numpy_helper.from_array(value, name) for name, value in outputs.items()]
    nodes = [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in tensors]
    types = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors]
    stored.graph.CopyFrom(onnx.helper.make_graph(nodes, "fixed", list(stored.graph.input), types))
    path = tmp_path_factory.mktemp("shapes") / "model.onnx"
    onnx.save(stored, path)
    return path


def test_help_imports_no_library():
    code = "from relation_rcnn.cli import main\ntry: main(['predict', '-h'])\nexcept SystemExit: 0"
    assert not python(code)[0] & {"numpy", "cv2", "PIL", "yaml", "matplotlib", "tqdm"}


def test_an_onnx_file_needs_no_torch_and_writes_what_a_detector_does(tmp_path):
    video = cv2.VideoWriter(str(tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (64, 64))
    video.write(cv2.resize(cv2.imread(str(STORED / "data/0.png")), (64, 64)))
    video.release()
    words = "predict", STORED / "data", tmp_path / "a.avi", "--weights", STORED / "model.onnx"
    imported, _ = command(*words, "--output", tmp_path / "light")
    assert not imported & {"matplotlib", "timm", "pycocotools", "onnx", "torchvision", "shapely"}
    assert run(*words, "--output", tmp_path / "full", {"OUTPUT_DIR": "."}) == 0  # through Detector
    assert json.loads((tmp_path / "light/detections.json").read_text())
    assert results(tmp_path / "light") == results(tmp_path / "full")


def test_so_do_its_masks_keypoints_and_labels_from_python(with_shapes, tmp_path):
    image = STORED / "data/0.png"
    call = "predict(sys.argv[1], weights=sys.argv[2], output=sys.argv[3], save_labels='coco')"
    python(f"from relation_rcnn import predict; {call}", image, with_shapes, tmp_path / "light")
    flags = "--weights", with_shapes, "--save-labels", "coco", "--output", tmp_path / "full"
    assert run("predict", image, *flags, {"OUTPUT_DIR": "."}) == 0
    assert results(tmp_path / "light") == results(tmp_path / "full")
    records = json.loads((tmp_path / "light/detections.json").read_text())
    assert [len(r["keypoints"]) for r in records if r["segmentation"]["counts"]] == [15, 15]


def test_a_detector_takes_its_heads_from_the_file(with_shapes):
    detector = Detector(with_shapes, threshold=0.5)
    model, found = detector.cfg.MODEL, detector(np.zeros((50, 60), np.uint8))["instances"]
    assert model.MASK_ON and model.KEYPOINT_ON and model.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS == 5
    assert found.pred_masks.shape == (2, 50, 60) and found.pred_keypoints.shape == (2, 5, 3)
    assert not Detector(STORED / "model.onnx").cfg.MODEL.MASK_ON


def test_a_checkpoint_says_how_to_get_detectron2(tmp_path):
    _, said = command("predict", STORED / "data/0.png", "--output", tmp_path, status=1)
    assert "needs Detectron2" in said and "Traceback" not in said


@pytest.mark.parametrize(("more", "status"), [([], 0), (["missing.png"], 1)])
def test_the_process_ends_with_its_status_and_all_that_it_printed(tmp_path, more, status):
    words = "predict", STORED / "data/0.png", *more, "--weights", STORED / "model.onnx"
    line = [sys.executable, "-m", "relation_rcnn", *words, "--output", tmp_path]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(line, cwd=ROOT, env=buffered, capture_output=True, text=True)
    assert done.returncode == status and "Images and frames: 1." in done.stdout
    assert json.loads((tmp_path / "detections.json").read_text())


def test_a_checkpoint_detects_the_same_without_importing_the_compiler(tmp_path):
    words = "predict", ROOT / "demo/images/cat.jpg", "--output"
    line = [sys.executable, "-X", "importtime", "-m", "relation_rcnn", *words, tmp_path / "quick"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "timm.layers" in done.stderr and "torch._dynamo" not in done.stderr
    assert run(*words, tmp_path / "usual") == 0
    quick, usual = (
        json.loads((tmp_path / name / "detections.json").read_text()) for name in ("quick", "usual")
    )
    assert len(quick) == len(usual) == 1
    assert quick[0]["bbox"] == pytest.approx(usual[0]["bbox"], rel=0.03)


def test_the_deferred_compiler_is_there_when_it_is_needed():
    code = """
from relation_rcnn.cli.deferred_compiler import defer_compiler
defer_compiler()
from torchvision.ops.roi_align import is_compile_supported
import torch
assert is_compile_supported("cpu") == torch._dynamo.utils.is_compile_supported("cpu")
print(torch.compile(torch.compiler.disable(recursive=False)(abs), backend="eager")(-2))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).split() == [b"2"]


def test_a_part_that_a_checkpoint_lacks_still_starts_at_random(tmp_path, monkeypatch):
    monkeypatch.setattr("relation_rcnn.checkpoints.building.LARGE", 1)
    cfg = config({"MODEL.REFINER.ENABLED": True})
    whole = seeded_model(cfg).state_dict()
    stored = {key: value for key, value in whole.items() if ".refiner." not in key}
    write_checkpoint(tmp_path / "m.pth", stored, cfg, list("abc"))
    loaded = load_model(Settings.for_weights(weights=tmp_path / "m.pth")).model.state_dict()
    assert all(torch.equal(loaded[key].cpu(), value) for key, value in stored.items())
    fresh = build_model(cfg).state_dict()
    assert all(loaded[key].any() == fresh[key].any() for key in whole.keys() - stored.keys())


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs a CPU affinity")
def test_threads_follow_the_environment_and_the_affinity(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(cv2, "getNumberOfCPUs", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5000, 5001, 5002})
    for asked, expected in [("2", 2), ("4,2", 4), ("99", 8), ("", 3), ("many", 3), ("0", 3)]:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert thread_count() == expected


@pytest.mark.parametrize(
    "words, message",
    [
        (("predict", ROOT / "demo/images", "--compare"), "need a PyTorch checkpoint"),
        (("export",), "needs Detectron2"),
    ],
)
def test_what_needs_pytorch_is_refused_in_a_line_without_it(tmp_path, words, message):
    flags = "--weights", STORED / "model.onnx", "--output", tmp_path / "out"
    _, errors = command(*words, *flags, status=1)
    assert message in errors and len(errors.splitlines()) == 1
