import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from support import PHOTOS, ROOT, TINY, assert_same_detections, photo, run

from relation_rcnn import InputError
from relation_rcnn.data import read_image
from relation_rcnn.outputs.drawing import class_color

CAT, ASTRONAUT = PHOTOS / "cat.jpg", PHOTOS / "astronaut.jpg"


def records(folder):
    return json.loads((folder / "detections.json").read_text())


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, target)


def test_the_demo_finds_the_astronaut_and_the_cat_once_each(tmp_path):
    command = [sys.executable, ROOT / "demo/demo.py", "--input", PHOTOS, "--output", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert str(tmp_path) in result.stdout and "Traceback" not in result.stderr
    found = records(tmp_path)
    assert [(r["file_name"], r["class_name"]) for r in found] == [
        (str(ASTRONAUT), "person"),
        (str(CAT), "cat"),
    ]
    assert all(r["bbox"][2] > 250 and r["bbox"][3] > 230 for r in found)
    assert cv2.imread(str(tmp_path / "cat.jpg")).shape == photo("cat").shape


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None\n"
    code += "from relation_rcnn.cli import main; main(['--help'])"
    assert "upgrade" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_list_gives_what_each_image_gives_alone(detector):
    images = [photo("cat"), photo(), photo("cat")[:, ::-1]]
    for together, image in zip(detector(images), images, strict=True):
        assert_same_detections(together["instances"], detector(image)["instances"], 1e-6)
    assert detector([]) == []


@pytest.mark.parametrize("shape", [(1, 1), (3, 5000), (4000, 2)])
def test_extreme_shapes_run(detector, shape):
    assert detector(np.zeros((*shape, 3), np.uint8))["instances"].image_size == shape


@pytest.mark.parametrize(
    "image", [None, b"cat.jpg", np.zeros((3, 8, 8)), np.zeros(8), np.zeros((0, 8, 3))]
)
def test_what_is_not_a_bgr_image_is_refused(detector, image):
    with pytest.raises(InputError, match="BGR image"):
        detector(image)


@pytest.mark.parametrize(
    "deepen",
    [
        lambda pixels: pixels.astype(np.uint16) * 16,
        lambda pixels: pixels.astype(np.uint16) * 3 + 29000,
        lambda pixels: pixels.astype(np.float32) / 255,
    ],
)
def test_a_deep_array_gives_what_its_file_gives(detector, tmp_path, deepen):
    pixels = deepen(photo("cat")[..., 1])
    cv2.imwrite(str(tmp_path / "cat.tif"), pixels)
    found = detector(pixels)["instances"]
    assert_same_detections(found, detector(read_image(tmp_path / "cat.tif"))["instances"], 1e-6)
    assert detector.class_names[found.pred_classes[0]] == "cat"


def test_filters_and_overrides(tmp_path):
    flags = "--output", tmp_path, "--confidence-threshold", 0
    assert (
        run(
            "predict",
            PHOTOS / "*.jpg",
            *flags,
            "--classes",
            "Cat",
            {"TEST.DETECTIONS_PER_IMAGE": 2},
        )
        == 0
    )
    assert {r["class_name"] for r in records(tmp_path)} == {"cat"}
    assert sum(r["file_name"] == str(CAT) for r in records(tmp_path)) == 2
    assert run("predict", CAT, *flags, "--classes", "dog") == 1


def test_nothing_of_the_users_is_overwritten_and_names_do_not_collide(tmp_path):
    first, second = copy(CAT, tmp_path / "a/x.JPG"), copy(ASTRONAUT, tmp_path / "b/x.JPG")
    bystander = copy(CAT, tmp_path / "a/x-2.JPG")
    for _ in range(2):  # a second run takes the same names
        assert run("predict", first, second, "--output", tmp_path / "a") == 0
        assert first.read_bytes() == bystander.read_bytes() == CAT.read_bytes()
        drawn = sorted(set((tmp_path / "a").glob("*.JPG")) - {first, bystander})
        assert [cv2.imread(str(path)).shape for path in drawn] == [
            photo("cat").shape,
            photo().shape,
        ]


def test_someone_elses_detections_file_is_kept(tmp_path):
    (tmp_path / "detections.json").write_text("mine")
    assert run("predict", CAT, "--output", tmp_path / "drawn.jpg") == 0
    assert (tmp_path / "detections.json").read_text() == "mine"
    assert "cat" in (tmp_path / "detections-2.json").read_text()


def test_a_blank_config_value_is_named(tmp_path, capsys):
    (tmp_path / "blank.yaml").write_text(f"_BASE_: {TINY}\nINPUT:\n  MIN_SIZE_TEST:")
    assert run("predict", CAT, "--config-file", tmp_path / "blank.yaml", "--output", tmp_path) == 1
    assert "INPUT.MIN_SIZE_TEST no value" in capsys.readouterr().err


def test_an_unreadable_image_is_skipped_and_fails_the_run(tmp_path, capsys):
    copy(CAT, tmp_path / "in/ünï/кот.jpg")
    (tmp_path / "in/broken.jpg").write_bytes(CAT.read_bytes()[:3000])
    assert run("predict", tmp_path / "in", "--output", tmp_path / "out") == 1
    assert "broken.jpg" in "".join(capsys.readouterr())
    assert (tmp_path / "out/ünï/кот.jpg").exists() and len(records(tmp_path / "out")) == 1


@pytest.mark.parametrize("camera", [False, True])
def test_video_and_webcam(tmp_path, monkeypatch, camera):
    frame, path = photo("cat")[:, :450], str(tmp_path / "in.avi")
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), 10, frame.shape[1::-1])
    for _ in range(3):
        writer.write(frame)
    writer.release()
    capture = cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda where: capture(path if where == 0 else where))
    assert run("predict", "--webcam" if camera else path, "--output", tmp_path / "out.mp4") == 0
    assert [(r["frame"], r["class_name"]) for r in records(tmp_path)] == [
        (i, "cat") for i in range(3)
    ]
    assert capture(str(tmp_path / "out.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3


def test_the_two_views(tmp_path):
    assert run("predict", CAT, "--output", tmp_path, "--compare", "--show-relations") == 0
    assert cv2.imread(str(tmp_path / "cat.compare.jpg")).shape[1] == 2 * photo("cat").shape[1]
    assert cv2.imread(str(tmp_path / "cat.relations.jpg")).std() > 10


def test_the_relations_view_draws_each_detection_where_it_is(tmp_path):
    cv2.imwrite(str(tmp_path / "cat.png"), photo("cat"))
    assert (
        run("predict", tmp_path / "cat.png", "--output", tmp_path / "out", "--show-relations") == 0
    )
    ((x, y, width, height),) = (record["bbox"] for record in records(tmp_path / "out"))
    panel = cv2.imread(str(tmp_path / "out/cat.relations.png"))
    drawn = np.argwhere((panel == class_color(0)).all(axis=2)).max(axis=0)
    scale = panel.shape[1] / photo("cat").shape[1]
    assert drawn / scale == pytest.approx([y + height, x + width], abs=3)


def test_a_stream_may_read_each_frame_into_one_buffer(detector):
    frame = photo("cat")

    def read(index):
        frame[:] = photo("cat") * (index % 2)
        return frame

    counts = [int((found.scores > 0.5).sum()) for _, _, found in detector.stream(range(6), read)]
    assert counts == [0, 1] * 3
