import json
import os
import shutil
import subprocess
import sys

from support import PHOTOS, ROOT, SMALL_INPUT, words


def test_the_environments_start_up_file_lets_onnxruntime_come_before_opencv():
    code = f"import site; site.addsitedir({str(ROOT / 'tools')!r}); import onnxruntime, cv2"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_installed_copy_predicts_and_trains_outside_the_checkout(tmp_path, shapes):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("relation_rcnn", "configs"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--quiet"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", site, source], check=True
    )
    shutil.rmtree(source)

    predict = ["predict", str(PHOTOS / "cat.jpg"), "--config-file", "relation_tiny.yaml"]
    train = ["train", "--data", str(shapes), "--epochs", "0.5", *words(SMALL_INPUT)]
    code = (
        "from relation_rcnn import cli, paths\n"
        f"assert paths.CONFIGS.is_relative_to({str(site)!r})\n"
        f"assert cli.main({predict}) == cli.main({train}) == 0"
    )
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    found = json.loads((tmp_path / "output/predict/detections.json").read_text())
    assert found[0]["class_name"] == "cat" and (tmp_path / "output/model_final.pth").exists()
