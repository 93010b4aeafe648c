import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import cv2
import numpy as np
import pytest
import torch
from support import (
    FPN,
    NARROW,
    ROOT,
    SMALL_INPUT,
    TINY,
    run,
    words,
    write_shapes,
)

from relation_rcnn import Detector

QUICK = NARROW | {"MODEL.WEIGHTS": "", "SOLVER.MAX_ITER": 4}
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def load(path):
    return torch.load(path, weights_only=True)


def last(folder):
    return load(folder / (folder / "last_checkpoint").read_text())


def ap(folder):
    return json.loads((folder / "results.json").read_text())["bbox"]["AP"]


def quick(data, output, *flags, **settings):
    return run(
        "train", "--data", data, "--config-file", FPN, "--output", output, *flags, QUICK | settings
    )


def test_one_command_learns_and_leaves_its_reports(trained):
    assert ap(trained) > 30
    pictures = "loss_curves ap_curves class_ap precision_recall confusion_matrix sample_predictions"
    assert {*pictures.split(), "model_best", "config"} <= {path.stem for path in trained.iterdir()}
    assert any(trained.glob("events.out.tfevents.*"))
    assert load(trained / "model_final.pth")["iteration"] == 12 * 8 // 2 - 1
    assert Detector(trained / "model_best.pth").class_names == ["disc", "square"]


def test_an_earlier_run_is_not_overwritten(trained, shapes, capsys):
    before = (trained / "model_final.pth").read_bytes()
    assert quick(shapes, trained) == 1
    assert "--resume" in capsys.readouterr().err
    assert run("train", "--output", trained, "--resume") == 0
    assert (trained / "model_final.pth").read_bytes() == before


def test_a_seed_repeats_the_run_and_json_files_can_be_named_in_yaml(shapes, tmp_path):
    train, val = (str(shapes / split / "_annotations.coco.json") for split in ("train", "val"))
    (tmp_path / "own.yaml").write_text(
        f"_BASE_: {FPN}\nDATASETS:\n  TRAIN: [{train}]\n  TEST: [{val}]"
    )
    assert (
        run("train", "--config-file", tmp_path / "own.yaml", "--output", tmp_path / "a", QUICK) == 0
    )
    assert quick(shapes, tmp_path / "b") == 0
    torch.testing.assert_close(last(tmp_path / "a")["model"], last(tmp_path / "b")["model"])


def test_the_schedule_follows_the_batch_and_the_length(shapes, tmp_path):
    settings = {k: v for k, v in QUICK.items() if k not in ("SOLVER.BASE_LR", "SOLVER.MAX_ITER")}
    assert (
        run(
            "train",
            "--data",
            shapes,
            "--config-file",
            FPN,
            "--output",
            tmp_path,
            "--epochs",
            2.5,
            settings,
        )
        == 0
    )
    solver = json.loads(last(tmp_path)["config"])["SOLVER"]
    assert (solver["MAX_ITER"], solver["STEPS"], solver["WARMUP_ITERS"]) == (10, [7, 9], 2)
    assert solver["BASE_LR"] == 0.0025


def test_a_stalled_run_stops_early(trained, shapes, tmp_path):
    still = {
        "SOLVER.BASE_LR": 1e-20,
        "SOLVER.MAX_ITER": 50,
        "TEST.EVAL_PERIOD": 1,
        "SOLVER.PATIENCE": 2,
        "MODEL.REFINER.ENABLED": False,
    }
    assert (
        run(
            "train",
            "--data",
            shapes,
            "--weights",
            trained / "model_final.pth",
            "--output",
            tmp_path,
            still,
        )
        == 0
    )
    assert load(tmp_path / "model_final.pth")["iteration"] == 2
    assert load(tmp_path / "model_best.pth")["iteration"] == 0


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"SOLVER.BASE_LR": 1e12, "SOLVER.MAX_GRAD_NORM": 0}, "learning rate is too high"),
        ({"SOLVER.LR_SCHEDULER_NAME": "Cosine"}, "SOLVER.LR_SCHEDULER_NAME is 'Cosine'"),
        ({"SOLVER.BASE_RL": 1}, "Did you mean SOLVER.BASE_LR"),
        ({"DATASETS.TEST": '("val")'}, "needs a comma"),
        ({"DATASETS.TEST": '("nope",)'}, "no split 'nope'"),
        ({"MODEL.MASK_ON": True}, "have no segmentation"),
        ({"MODEL.WEIGHTS": "relation-rcnn://tiny_voc5.pth"}, "another backbone"),
    ],
)
def test_mistakes_stop_with_their_cause(shapes, tmp_path, capsys, settings, message):
    assert quick(shapes, tmp_path, **settings) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("*.pth"))


def test_a_missing_image_stops_the_run_before_it_starts(tmp_path, capsys):
    data = write_shapes(tmp_path / "data")
    (data / "val" / "val2.png").unlink()
    assert quick(data, tmp_path / "run") == 1
    assert "val2.png" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_with_no_boxes_in_val_the_best_model_is_the_latest(tmp_path, capsys):
    data = write_shapes(tmp_path / "data", (2, 1))
    file = data / "val/_annotations.coco.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"annotations": []}))
    assert quick(data, tmp_path / "run", **{"TEST.EVAL_PERIOD": 1, "SOLVER.PATIENCE": 1}) == 0
    assert load(tmp_path / "run/model_best.pth")["iteration"] == 3 and ap(tmp_path / "run") is None
    printed = capsys.readouterr().out
    assert "no AP" in printed and "AP nan" not in printed


def test_a_very_thin_image_trains_and_validates(tmp_path):
    data = write_shapes(tmp_path / "data", (2, 1))
    for split in ("train", "val"):
        file = data / split / "_annotations.coco.json"
        content = json.loads(file.read_text())
        content["images"][0] |= {"width": 20000, "height": 4}
        content["annotations"][0]["bbox"] = [100, 0, 5000, 4]
        file.write_text(json.dumps(content))
        cv2.imwrite(str(data / split / f"{split}0.png"), np.zeros((4, 20000, 3), np.uint8))
    assert quick(data, tmp_path / "run", **{"SOLVER.MAX_ITER": 1}) == 0
    assert ap(tmp_path / "run") is not None


def start(data, output, *flags, launcher=(), stderr=None, **settings):
    command = [sys.executable, *launcher, str(ROOT / "train_net.py"), "--config-file", FPN, *flags]
    command += words(QUICK | {"DATASETS.ROOT": data, "OUTPUT_DIR": output} | settings)
    return subprocess.Popen(
        command, env=ONE_THREAD, start_new_session=True, stdout=subprocess.DEVNULL, stderr=stderr
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_holds_its_folder_until_interrupted_and_then_resumes(
    shapes, tmp_path, capsys, number
):
    settings = {
        "SOLVER.MAX_ITER": 30,
        "SOLVER.OPTIMIZER": "AdamW",
        "SOLVER.CHECKPOINT_PERIOD": 3,
        "SOLVER.LR_SCHEDULER_NAME": "WarmupCosineLR",
        "DATALOADER.NUM_WORKERS": 1,
    }
    process = start(shapes, tmp_path, **settings)
    while not (tmp_path / "last_checkpoint").exists() and process.poll() is None:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGSTOP)
    assert run("train", "--output", tmp_path, "--resume") == 1
    assert "in use by a run" in capsys.readouterr().err
    os.killpg(process.pid, number)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGCONT)
    assert process.wait(120) == (-number if number == signal.SIGKILL else 128 + number)
    assert 2 <= last(tmp_path)["iteration"] < 29

    assert run("train", "--output", tmp_path, "--resume") == 0
    state = last(tmp_path)["trainer"]
    assert {int(s["step"]) for s in state["_trainer"]["optimizer"]["state"].values()} == {30}
    assert state["hooks"]["LRScheduler"]["last_epoch"] == 30


def test_ctrl_c_saves_though_it_also_ends_the_reader_of_the_output(shapes, tmp_path):
    settings = {"SOLVER.MAX_ITER": 100, "SOLVER.CHECKPOINT_PERIOD": 5, "SOLVER.OPTIMIZER": "AdamW"}
    process = start(shapes, tmp_path, stderr=subprocess.PIPE, **settings)
    while not (tmp_path / "last_checkpoint").exists() and process.poll() is None:
        time.sleep(0.01)
    time.sleep(0.02)
    os.killpg(process.pid, signal.SIGSTOP)
    process.stderr.close()  # as `tee` does
    for number in (signal.SIGINT, signal.SIGCONT):
        os.killpg(process.pid, number)
    process.wait(120)
    saved = last(tmp_path)
    steps = {int(s["step"]) for s in saved["trainer"]["_trainer"]["optimizer"]["state"].values()}
    assert 5 <= saved["iteration"] < 99 and steps == {saved["iteration"] + 1}


@pytest.mark.parametrize("way", ["flags", "torchrun", "machines"])
def test_two_processes_of_which_one_sees_only_empty_images(tmp_path, way):
    data = write_shapes(tmp_path / "data", counts=(2, 3))
    file = data / "train" / "_annotations.coco.json"
    content = json.loads(file.read_text())
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] == 0]
    file.write_text(json.dumps(content))
    # Each epoch gives one process the labelled image and the other the empty one.
    if way == "flags":
        process = start(data, tmp_path / "run", "--num-gpus", "2", "--dist-url", "auto")
    elif way == "machines":
        flags = "--num-machines", "2", "--dist-url", f"file://{tmp_path}/meeting", "--machine-rank"
        process, other = (start(data, tmp_path / "run", *flags, rank) for rank in "01")
        assert other.wait(240) == 0
    else:
        loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback
        process = start(data, tmp_path / "run", launcher=launcher)
    assert process.wait(240) == 0
    assert last(tmp_path / "run")["iteration"] == 3 and (tmp_path / "run/results.json").exists()
    assert (tmp_path / "run" / "log.txt.rank1").exists()


def test_resuming_keeps_the_runs_settings_but_takes_overrides(shapes, tmp_path):
    stock_default = {"SOLVER.MOMENTUM": 0.8, "SOLVER.WARMUP_ITERS": 0, "SOLVER.BASE_LR": 0.001}
    assert quick(shapes, tmp_path, **stock_default) == 0
    flags = "--config-file", FPN, "--output", tmp_path, "--resume"
    assert run("train", *flags, {"SOLVER.MAX_ITER": 5, "SOLVER.STEPS": ()}) == 0
    assert last(tmp_path)["trainer"]["hooks"]["LRScheduler"]["base_lrs"][0] == 0.001
    assert run("train", *flags, {"SOLVER.MAX_ITER": 6, "SOLVER.BASE_LR": 1e-5}) == 0
    group = last(tmp_path)["trainer"]["_trainer"]["optimizer"]["param_groups"][0]
    assert (group["lr"], group["momentum"]) == (pytest.approx(1e-5), 0.8)


def test_eval_only_with_resume_scores_the_runs_last_checkpoint(trained, shapes, tmp_path):
    shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("eval"))
    (tmp_path / "own.yaml").write_text(f"_BASE_: {TINY}\nDATASETS:\n  TEST: [registered_elsewhere]")
    command = [sys.executable, ROOT / "train_net.py", "--config-file", tmp_path / "own.yaml"]
    command += ["--eval-only", "--resume", "--data", shapes, "--output", tmp_path / "run"]
    subprocess.run(command + words(SMALL_INPUT), check=True, stdout=subprocess.DEVNULL)
    assert ap(tmp_path / "run/eval") == pytest.approx(ap(trained), abs=0.5)
