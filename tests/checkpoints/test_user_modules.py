"""`--import`: finding the user's module, and the defaults that it gives."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from support import FPN, PHOTOS, config, run

import relation_rcnn
from relation_rcnn import InputError
from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.checkpoints.user_modules import imported, imported_names, with_same_imports
from relation_rcnn.cli.common import split_overrides

KEYS = """
from detectron2.config import CfgNode

def add_my_config(cfg):
    cfg.MINE = CfgNode({"WIDTH": 8, "SIZES": (1, 2)})
    cfg.MODEL.TIMM = CfgNode({"BASE_NAME": "resnet50"})
    cfg.MODEL.RPN.NMS_THRESH = 0.5

def add_other_config(cfg, dataset):
    raise AssertionError("This needs more than a config.")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_keys.py").write_text(KEYS)
    (tmp_path / "code/my_package").mkdir(parents=True)
    (tmp_path / "code/my_package/__init__.py").write_text("from my_keys import add_my_config")
    (tmp_path / "my_data.py").write_text("")
    (tmp_path / "own.yaml").write_text(f"_BASE_: {FPN}\nMINE: {{WIDTH: 4}}")
    yield
    for name in ("my_keys", "my_package", "my_data"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["my_keys", "my_keys.py", "code/my_package/"])
def test_a_modules_keys_have_their_defaults_for_that_command_alone(name):
    path = list(sys.path)
    with imported([name]):
        assert Settings("own.yaml").cfg.MINE == {"WIDTH": 4, "SIZES": (1, 2)}
        with pytest.raises(InputError, match="Did you mean MINE.WIDTH"):
            Settings("own.yaml", ["MINE.WIDHT", 4])
    with pytest.raises(InputError, match="MINE.WIDTH in own.yaml.*--import"):
        Settings("own.yaml")
    assert sys.path == path


@pytest.mark.parametrize("name", ["my_data", "my_keys"])
def test_an_import_lets_no_mistyped_key_through(tmp_path, name):
    (tmp_path / "typo.yaml").write_text("MODEL: {POSTPROCESSING: {NAME: LearnedNMS}}")
    with pytest.raises(InputError, match="Did you mean MODEL.POSTPROCESSOR"), imported([name]):
        Settings("typo.yaml")


def test_a_checkpoints_values_win_over_the_modules_defaults(tmp_path):
    cfg = config()
    cfg.MODEL.MY_DEPTH = 2
    write_checkpoint(tmp_path / "model.pth", {"w": torch.ones(1)}, cfg, ["a"])
    with imported(["my_keys"]):
        found = Settings.for_weights(None, "model.pth", ["MODEL.MY_DEPTH", "3"]).cfg
        assert (found.MODEL.RPN.NMS_THRESH, found.MODEL.MY_DEPTH, found.MINE.WIDTH) == (0.7, 3, 8)
    assert Settings.for_weights(None, "model.pth", ["MODEL.MY_DEPTH", 3]).cfg.MODEL.MY_DEPTH == 3
    with pytest.raises(InputError, match="Did you mean MODEL.MY_DEPTH"):
        Settings.for_weights(None, "model.pth", ["MODEL.MY_DEPHT", "3"])


def test_a_job_for_another_process_carries_the_imports():
    with imported(["my_keys"]):
        sent = pickle.dumps(with_same_imports(imported_names))
    del sys.modules["my_keys"]
    assert pickle.loads(sent)() == ["my_keys"] and "my_keys" in sys.modules


@pytest.mark.parametrize(
    "key", ["META_ARCHITECTURE", "BACKBONE.NAME", "ROI_HEADS.NAME", "ROI_BOX_HEAD.NAME"]
)
def test_an_unregistered_name_points_to_the_flag_and_imports_nothing(tmp_path, capsys, key):
    cfg = config({f"MODEL.{key}": "my_keys"})
    write_checkpoint(tmp_path / "model.pth", {"w": torch.ones(1)}, cfg, ["a"])
    assert run("predict", PHOTOS / "cat.jpg", "--weights", "model.pth") == 1
    message = capsys.readouterr().err
    assert f"MODEL.{key} is 'my_keys'" in message and "--import" in message
    assert "my_keys" not in sys.modules


@pytest.mark.parametrize(
    "name, message",
    [
        ("my_kyes", "no such module"),
        ("my_keys.parts", "no such module"),
        ("gone/parts.py", "no such module"),
        ("", "no such module"),
        (".my_keys", "no such module"),
        ("needy", "No module named 'its_own_dependency'"),
        ("json.py", "another module is called json"),
    ],
)
def test_a_module_that_cannot_be_imported_is_named(tmp_path, name, message):
    (tmp_path / "needy.py").write_text("import its_own_dependency")
    (tmp_path / "json.py").write_text("")
    with pytest.raises(InputError, match=message), imported([name]):
        pass


def test_a_key_in_the_users_own_section_is_no_input_file():
    words = ["IMG_1.JPG", "--output", "RUN.A", "MINE.WIDTH", "4"]
    assert split_overrides(words) == (words[:3], words[3:])


@pytest.mark.parametrize("name", ["Detector", "predict", "evaluate", "train", "upgrade", "export"])
def test_in_python_a_keyword_takes_the_flags_place(name):
    """With the user's key known, each call gets as far as the weights."""
    keywords = {"config_file": "own.yaml", "weights": "missing.pth"}
    keywords |= {"inputs": PHOTOS / "cat.jpg"} if name == "predict" else {}
    with pytest.raises(InputError, match="MINE.WIDTH in own.yaml.*imports="):
        getattr(relation_rcnn, name)(**keywords)
    with imported("my_keys"):
        module = sys.modules["my_keys"]
    for imports in ("my_data,my_keys", ["my_keys.py"], Path("code/my_package"), module):
        with pytest.raises(InputError, match="missing.pth"):
            getattr(relation_rcnn, name)(**keywords, imports=imports)
    assert not imported_names()
