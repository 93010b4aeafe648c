"""Whatever goes wrong, `predict` says so and keeps what it has, and what was there before."""

import io
import json
import random
import resource
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import ROOT, run

from relation_rcnn.cli.common import guarded
from relation_rcnn.cli.tuning import tune_process
from relation_rcnn.outputs.writing import atomic_write

STORED = ROOT / "tests/checkpoints/format_1"


def predict(*args):
    return run("predict", *args, "--weights", STORED / "model.pth")


def shapes_at(path, number=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(STORED / f"data/{number}.png", path)


def write_video(path, codec, rate=10, frames=6):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, (96, 96))
    for number in range(frames):
        writer.write(cv2.imread(str(STORED / f"data/{number}.png")))
    writer.release()
    return path


def detected(folder, name="detections.json"):
    records = json.loads((folder / name).read_text())
    return {(Path(r["file_name"]).name, r.get("frame")) for r in records}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".drawn")
    return {path: path.read_bytes() for path in files}


@contextmanager
def room_for(size):
    """No file can grow past `size`, which fails a write as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_the_newest_result_takes_the_name_and_a_mistyped_input_moves_nothing(tmp_path, capsys):
    out = tmp_path / "out"
    days = [shapes_at(tmp_path / f"day{day}/a.png", day).parent for day in (1, 2)]
    assert predict(days[0], "--output", out) == 0
    first = contents(out)
    assert predict(tmp_path / "dya1", "--output", out) == 1
    assert predict(days[0], "--output", out) == 0
    assert contents(out) == first
    shapes_at(days[0] / "b.png")
    assert predict(days[0], "--output", out) == 0
    assert detected(out) == {("a.png", None), ("b.png", None)}
    assert detected(out / "earlier/run") == {("a.png", None)}
    assert f"replaced: 1. They are now in {out / 'earlier/run'}" in capsys.readouterr().out
    assert predict(days[1], "--output", out) == 0
    assert "day2" in (out / "detections.json").read_text()
    assert (out / "earlier/run-2/a.png").read_bytes() == first[out / "a.png"]


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    printed = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed, "cp1252"))
    tune_process.cache_clear()
    assert predict(STORED / "data/0.png", "--output", tmp_path / "猫") == 0
    assert rb"\u732b" in printed.getvalue()


def test_a_new_result_of_the_same_inputs_moves_the_old_one_aside(tmp_path):
    out, seen = tmp_path / "out", set()  # inside the input folder, so results could be read again
    for number in range(3):
        shapes_at(tmp_path / "a.png", number)
        assert predict(tmp_path, "--output", out) == 0
        assert detected(out) == {("a.png", None)}
        seen |= {(out / name).read_bytes() for name in ("a.png", "detections.json")}
    assert len(seen) == 6 and set(contents(out).values()) == seen


def test_each_file_in_a_folder_is_read_or_named(tmp_path, capsys):
    folder = shapes_at(tmp_path / "in/a.png").parent
    (folder / "linked").symlink_to(shapes_at(tmp_path / "far/b.png").parent)
    (folder / "loop").symlink_to(folder)
    write_video(tmp_path / "c.ts", "mpg2", 25, frames=2).rename(folder / "c.MTS")
    passed_over = ["d.HEIC", "e.heic", "notes", ".f.png"]
    for name in passed_over:
        (folder / name).write_text("other")
    assert predict(folder, "--output", tmp_path / "out") == 0
    assert detected(tmp_path / "out") == {
        ("a.png", None),
        ("b.png", None),
        ("c.MTS", 0),
        ("c.MTS", 1),
    }
    said = capsys.readouterr().out
    assert "Passed over 2 (.heic" in said and all(name in said for name in passed_over)


def test_odd_frame_rates_are_kept(tmp_path):
    rng = random.Random(0)
    rates = [119.947, 65.537, *(round(rng.uniform(0.5, 990), 3) for _ in range(4))]
    for number, rate in enumerate(rates):  # the suffix has them drawn as MPEG-4
        write_video(tmp_path / "v.avi", "MJPG", rate, frames=2).rename(tmp_path / f"{number}.mkv")
    assert predict(tmp_path, "--output", tmp_path / "out") == 0
    for number, rate in enumerate(rates):
        drawn = cv2.VideoCapture(str(tmp_path / f"out/{number}.mkv"))
        assert drawn.get(cv2.CAP_PROP_FPS) == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize(
    "name, codec", [("v.avi", "MJPG"), ("v.mkv", "MJPG"), ("v.wmv", "WMV2"), ("v.flv", "FLV1")]
)
def test_a_video_that_is_cut_short_fails_and_keeps_its_frames(tmp_path, capsys, name, codec):
    video = write_video(tmp_path / name, codec, frames=12)
    (tmp_path / f"cut-{name}").write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    assert predict(tmp_path, "--output", tmp_path / "out") == 1
    said = capsys.readouterr()
    assert f"cut-{name} is cut short: read " in said.out and "1 of 2 inputs" in said.err
    assert {(f"cut-{name}", 0), (name, 11)} <= detected(tmp_path / "out")


def test_a_whole_video_that_overstates_its_length_passes(tmp_path):
    video = write_video(tmp_path / "v.mkv", "MJPG")
    content = bytearray(video.read_bytes())
    duration = content.index(b"\x44\x89\x88") + 3  # as when the sound outlasts the picture
    content[duration : duration + 8] = np.array(5000, ">f8").tobytes()
    video.write_bytes(content)
    assert cv2.VideoCapture(str(video)).get(cv2.CAP_PROP_FRAME_COUNT) == 50
    assert predict(video, "--output", tmp_path / "out") == 0


def test_the_frames_after_a_damaged_one_are_read(tmp_path, capsys):
    video = write_video(tmp_path / "v.avi", "MJPG")
    parts = video.read_bytes().split(b"\xff\xd8")
    end = parts[3].index(b"\xff\xd9")
    parts[3] = bytes(end) + parts[3][end:]
    video.write_bytes(b"\xff\xd8".join(parts))
    assert predict(video, "--output", tmp_path / "out") == 1
    assert "is damaged: read 5 of 6 frames" in capsys.readouterr().out
    assert {frame for _, frame in detected(tmp_path / "out")} == {0, 1, 3, 4, 5}


@pytest.mark.parametrize("name", ["v.avi", "v.mkv", "v.mov"])
def test_damaged_frames_at_the_end_count_as_lost(tmp_path, capsys, name):
    video = write_video(tmp_path / name, "MJPG")
    content = bytearray(video.read_bytes())
    start, end = content.rindex(b"\xff\xd8\xff"), content.rindex(b"\xff\xd9")
    content[start:end] = b"U" * (end - start)
    video.write_bytes(content)
    assert predict(video, "--output", tmp_path / "out") == 1
    assert "is damaged: read 5 of 6 frames" in capsys.readouterr().out


def test_a_video_that_was_trimmed_without_encoding_passes(tmp_path):
    video = write_video(tmp_path / "v.mp4", "mp4v")
    content = bytearray(video.read_bytes())
    for box, offset in (b"tkhd", 24), (b"elst", 12):  # their durations, in milliseconds
        start = content.rindex(box) + offset
        content[start : start + 4] = (300).to_bytes(4, "big")
    video.write_bytes(content)
    assert predict(video, "--output", tmp_path / "out") == 0
    assert {frame for _, frame in detected(tmp_path / "out")} == {0, 1, 2}


@pytest.mark.parametrize("name", ["v.ts", "v.m2ts"])
def test_a_stream_that_ends_inside_a_packet_is_cut_short(tmp_path, capsys, name):
    video = write_video(tmp_path / name, "mpg2", 25)
    (tmp_path / f"cut-{name}").write_bytes(video.read_bytes()[: video.stat().st_size // 2 | 1])
    assert predict(tmp_path, "--output", tmp_path / "out") == 1
    said = capsys.readouterr()
    assert f"cut-{name} is cut short" in said.out and "1 of 2 inputs" in said.err


def test_a_picture_that_cannot_be_written_loses_no_detections(tmp_path, capsys):
    for name in ("in/a/a.png", "in/b.png", "out/a"):  # a file is where a folder must go
        shapes_at(tmp_path / name)
    assert predict(tmp_path / "in", "--output", tmp_path / "out") == 1
    assert detected(tmp_path / "out") == {("a.png", None), ("b.png", None)}
    assert "a.png" in capsys.readouterr().out and (tmp_path / "out/b.png").exists()


@pytest.mark.parametrize("name", ["a.png", "a.avi", "a.mp4", "a.mkv"])
def test_a_full_disk_names_the_picture_and_keeps_the_detections(tmp_path, capsys, name):
    source, out = tmp_path / name, tmp_path / "out"
    shapes_at(source) if name == "a.png" else write_video(source, "mp4v")
    assert predict(source, "--output", out) == 0
    before = contents(out)
    with room_for(len(before[out / name]) - 20):
        status = predict(source, "--output", out)
    assert status == 1 and capsys.readouterr().err.endswith(f"{out / name}: File too large\n")
    assert contents(out) == before
    with room_for(len(before[out / name]) // 2):
        assert predict(source, "--output", tmp_path / "new") == 1
    assert detected(tmp_path / "new") == detected(out) and len(contents(tmp_path / "new")) == 1


def test_a_full_disk_leaves_no_half_of_the_detections(tmp_path, capsys):
    with room_for(50):
        status = predict(STORED / "data/0.png", "--output", tmp_path)
    assert status == 1 and not contents(tmp_path)
    assert f"{tmp_path / 'detections.json'}: File too large" in capsys.readouterr().err


@pytest.mark.parametrize("size", [10, 5000, 100_000, 400_500])
def test_a_full_disk_names_the_checkpoint_and_keeps_the_older_one(tmp_path, capsys, size):
    def save():
        with atomic_write(path) as file:
            torch.save({"weights": torch.ones(100_000)}, file)

    path = tmp_path / "model.pth"
    path.write_bytes(b"older")
    with room_for(size):
        status = guarded(save)
    assert status == 1 and capsys.readouterr().err == f"Error: {path}: File too large\n"
    assert contents(tmp_path) == {path: b"older"}
