"""The commands as functions, in a process that is not theirs."""

import json
import logging
import multiprocessing
import random
import shutil
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import NARROW, PHOTOS, ROOT, SMALL_INPUT, config, photo, results_in, seeded_model

import relation_rcnn
from relation_rcnn import InputError
from relation_rcnn.inference.sources import find_sources

SHORT = SMALL_INPUT | {"SOLVER.MAX_ITER": 2, "MODEL.REFINER.ENABLED": False, "MODEL.DEVICE": "cpu"}


def process_state():
    loggers = map(logging.getLogger, ("", "relation_rcnn", "detectron2"))
    return (
        [(logger.level, logger.propagate, logger.handlers[:]) for logger in loggers],
        [signal.getsignal(number) for number in signal.valid_signals()],
        random.getstate(),
        torch.get_rng_state().tolist(),
        list(warnings.filters),
        multiprocessing.active_children(),
    )


def test_training_twice_once_off_the_main_thread_leaves_the_process_as_it_was(
    shapes, tmp_path, capsys, caplog
):
    train, opts = relation_rcnn.train, SHORT | {"DATALOADER.NUM_WORKERS": 1}
    before = process_state()
    first = train(data=shapes, output=tmp_path / "a", seed=1, opts=opts)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(train, data=shapes, output=tmp_path / "b", seed=1, opts=opts).result()
    assert process_state() == before
    assert capsys.readouterr().out.count("Schedule: 2 steps") == 2
    assert not [record for record in caplog.records if record.levelno < logging.WARNING]
    assert first.results == results_in(tmp_path / "a") and "AP" in first.results["bbox"]
    a, b = (torch.load(run.weights)["model"] for run in (first, second))
    assert all(torch.equal(a[key], b[key]) for key in a)
    assert str(second.output) not in (first.output / "log.txt").read_text()
    assert train(output=first.output, resume=True) == first


def test_a_script_with_no_main_guard_trains_with_workers(shapes, tmp_path):
    """From Python 3.14, workers come from a fork server, which would run the script again."""
    opts = NARROW | {"MODEL.WEIGHTS": "", "SOLVER.MAX_ITER": 1, "DATALOADER.NUM_WORKERS": 1}
    opts["MODEL.REFINER.ENABLED"] = False
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import relation_rcnn\n"
        f"relation_rcnn.train(data={str(shapes)!r}, output='run', opts={opts!r},"
        " config_file='relation_fpn.yaml')\n"
    )
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
    assert (tmp_path / "run/model_final.pth").exists()


def test_upgrade_returns_its_checkpoint_and_scores(trained, shapes, tmp_path):
    upgrade, before = relation_rcnn.upgrade, process_state()
    run = upgrade(weights=trained / "model_final.pth", data=shapes, output=tmp_path, steps=1)
    assert process_state() == before
    assert run.weights == run.best_weights == tmp_path / "model_final.pth"
    assert run.results == results_in(tmp_path) and run.results["bbox"]["AP"] > 0


def test_predict_returns_what_it_wrote(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    wrote = relation_rcnn.predict(PHOTOS / "cat.jpg", output="~/new", save_labels="voc", tile=256)
    assert wrote.output == tmp_path / "new"
    (found,) = json.loads(wrote.detections.read_text())
    assert found["class_name"] == "cat" and (wrote.dataset / "Annotations/cat.xml").is_file()
    with pytest.raises(InputError, match="--tile 0"):
        relation_rcnn.predict(PHOTOS / "cat.jpg", output=tmp_path, compare=True, tile=True)
    with pytest.raises(InputError, match="use Detector"):
        relation_rcnn.predict(photo("cat"))


@pytest.mark.parametrize("name", ["train", "upgrade", "export"])
def test_mistakes_raise_input_error(name, shapes, tmp_path):
    with pytest.raises(InputError, match=r"missing\.pth"):
        output = tmp_path / ("model.onnx" if name == "export" else "run")
        getattr(relation_rcnn, name)(weights=tmp_path / "missing.pth", data=shapes, output=output)


def test_an_output_that_is_a_file_raises_input_error(shapes, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(InputError, match="taken"):
        relation_rcnn.train(data=shapes, output=tmp_path / "taken")


def test_the_callers_logging_takes_the_place_of_printing(tmp_path, capsys, caplog):
    for level, logged in ((logging.INFO, True), (logging.WARNING, False)):
        caplog.clear()
        with caplog.at_level(level, "relation_rcnn"), pytest.raises(InputError):
            relation_rcnn.train(output=tmp_path, resume=True)
        assert ("Nothing to resume" in caplog.text) == logged
        assert not capsys.readouterr().out


def test_names_are_given_as_the_flags_take_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = config()
    torch.save({"model": seeded_model(cfg).state_dict()}, "stock.pth")
    names, file = ["red box", "disc", "魚"], tmp_path / "names.txt"
    file.write_text("red box\r\ndisc\n\n魚\n", encoding="utf-8-sig")
    for given in ("red box, disc,魚", "names.txt", file, names):
        assert relation_rcnn.Detector("stock.pth", cfg, class_names=given).class_names == names
    with pytest.raises(InputError, match=r"gone\.txt"):
        relation_rcnn.Detector("stock.pth", cfg, class_names="gone.txt")
    model = {"weights": "stock.pth", "config_file": cfg, "class_names": file}
    for classes, kept in ((file, names), ("disc,魚", names[1:])):
        wrote = relation_rcnn.predict(
            PHOTOS / "cat.jpg", **model, classes=classes, confidence_threshold=0
        )
        found = json.loads(wrote.detections.read_bytes())
        assert {each["class_name"] for each in found} == set(kept)


def test_a_misplaced_or_impossible_threshold_is_refused(detector):
    with pytest.raises(InputError, match="threshold=0.5"):
        relation_rcnn.Detector(None, 0.5)
    image = photo()[:64, :64]
    with pytest.raises(InputError, match="from 0 to 1"):
        detector.draw(image, detector(image), threshold=50)


def test_a_glob_may_start_in_a_folder_with_brackets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("my data [v1]/images", "my data v/images"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.jpg").touch()
    for pattern in ("my data [v1]/images/*.jpg", f"{tmp_path}/my data [v1]/**/[ab].jpg"):
        (found,) = find_sources([pattern], tmp_path / "output")
        assert found.path.absolute() == tmp_path / "my data [v1]/images/a.jpg"


def test_training_names_the_starting_weights_that_saw_its_validation_images(
    trained, shapes, tmp_path, capsys
):
    """Its class names also test the plots' fonts."""
    data = shutil.copytree(shapes, tmp_path / "data")
    for name, other in (("train", "was_train"), ("val", "train"), ("was_train", "val")):
        (data / name).rename(data / other)
    for labels in data.rglob("*.json"):
        labels.write_text(labels.read_text().replace("disc", r"\u9b5a"))
    weights = trained / "model_final.pth"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        relation_rcnn.train(data=data, weights=weights, output=tmp_path / "run", opts=SHORT)
    said = f"The starting weights, {weights}, were already trained on images in data/val."
    assert said in capsys.readouterr().out
    assert (tmp_path / "run/confusion_matrix.png").is_file()
