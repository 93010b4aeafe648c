"""A config that a program wrote opens whole on either build, and a typo is still caught."""

import random

import pytest
import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from support import FPN, STOCK, config, seeded_model

from relation_rcnn import InputError
from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.checkpoints.unknown_keys import UPSTREAM_KEYS, flatten
from relation_rcnn.checkpoints.user_modules import imported

IS_UPSTREAM = "REPEAT_SQRT" in get_cfg().DATALOADER
OWN = {
    "MODEL.MY_NET.WIDTH": 8,
    "MODEL.MY_NET.VERSION": "2027",
    "MODEL.RESNETS.RES4_DILATION": 2,
    "MODEL.POINT_HEAD.DEPTH": 2,  # PointRend has a section of this name, with other keys
    "DATASETS.VAL": ["a", "b"],
    "MODEL.FPN.NORM": None,
    "TRACKER.NAME": None,
}


def nested(values, into=None):
    tree = {} if into is None else into
    for key, value in values.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


@pytest.fixture
def dump(tmp_path):
    """Writes Detectron2's whole config, with these values and without these keys."""

    def write(values=None, without=()):
        stock = flatten(yaml.safe_load(get_cfg().dump()))
        kept = {key: value for key, value in stock.items() if key not in without}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(nested(kept | (values or {}))))
        return tmp_path / "config.yaml"

    return write


def opened(source, *opts):
    return flatten(Settings.for_weights(source, None, opts).cfg)


def test_a_dump_of_either_build_opens_with_the_users_keys(dump):
    assert opened(dump(UPSTREAM_KEYS | OWN)).items() >= (UPSTREAM_KEYS | OWN).items()
    assert opened(dump(OWN, without=UPSTREAM_KEYS)).items() >= OWN.items()
    assert opened(dump(OWN), "MODEL.MY_NET.WIDTH", "16")["MODEL.MY_NET.WIDTH"] == 16


@pytest.mark.skipif(not IS_UPSTREAM, reason="needs upstream Detectron2")
def test_upstreams_keys_are_listed_with_its_defaults():
    assert flatten(get_cfg()).items() >= UPSTREAM_KEYS.items()


def test_what_only_a_script_could_assign_opens(dump):
    values = {"DATASETS.TRAIN": "mine", "INPUT.MIN_SIZE_TRAIN": 600, "SOLVER.BASE_LR": 1}
    found = opened(dump(values | {"OUTPUT_DIR": "2027"}))
    assert [found[key] for key in [*values, "OUTPUT_DIR"]] == [("mine",), (600,), 1.0, "2027"]
    with pytest.raises(InputError, match="config.yaml.*SOLVER.MAX_ITER"):
        opened(dump({"SOLVER.MAX_ITER": "long"}))


def test_the_users_keys_survive_in_checkpoints_and_dumps(dump, tmp_path):
    cfg = Settings.for_weights(dump(UPSTREAM_KEYS | OWN | {"MODEL.MY_NET.EXTRAS": {}})).cfg
    (tmp_path / "again.yaml").write_text(cfg.dump())
    write_checkpoint(tmp_path / "model.pth", {"w": torch.ones(1)}, cfg, ["a"])
    for again in (
        Settings(tmp_path / "again.yaml"),
        Settings.for_weights(None, tmp_path / "model.pth"),
    ):
        assert flatten(again.cfg).items() >= (UPSTREAM_KEYS | OWN).items()
        assert again.cfg.MODEL.MY_NET.EXTRAS == {}


def test_a_slip_in_any_key_of_a_dump_is_caught(dump):
    rng = random.Random(0)
    long_names = [
        key for key in flatten(get_cfg()) if key.split(".")[-1].replace("_", "").isalpha()
    ]
    for key in rng.sample([key for key in long_names if len(key.split(".")[-1]) > 4], 6):
        at = len(key) - rng.randint(1, 4)
        typo = key[:at] + rng.choice(["", "Q", key[at] * 2]) + key[at + 1 :]
        with pytest.raises(InputError, match=f"{typo} in .*config.yaml. Did you mean"):
            Settings(dump({typo: 1}, without=rng.choice([[key], []])))
    with pytest.raises(InputError, match="Did you mean MODEL.ROI_HEADS.NUM_CLASSES"):
        Settings(dump({"MODEL.ROI_HEADS.NUM_CLASS": 1}, without=["MODEL.ROI_HEADS.NUM_CLASSES"]))


def test_every_key_that_a_dump_adds_is_named_in_a_warning(dump, caplog):
    added = {f"MODEL.OWN_{index}": index for index in range(12)} | {"SOLVER.LEARNING_RATE": 0.1}
    opened(dump(UPSTREAM_KEYS))
    assert not caplog.records
    opened(dump(added))
    (record,) = caplog.records
    assert record.levelname == "WARNING" and all(key in record.getMessage() for key in added)


@pytest.mark.parametrize(
    "text, message",
    [
        ("SOLVER: {LEARNING_RATE: 0.1}", "SOLVER.LEARNING_RATE in .*--import"),
        ("MODEL: {POSTPROCESOR: {NAME: NMS}}", "Did you mean MODEL.POSTPROCESSOR?"),
        ("MODEL: {MY_NET: {WIDHT: 4}}", "MODEL.MY_NET.WIDHT"),
        ("SEED: !!python/object/apply:eval ['1']", "line 2.* is not plain YAML"),
        ("MODEL.MASK_ON: True", "has MODEL.MASK_ON as one name"),
        ("MODEL: {POSTPROCESSOR: NMS}", "POSTPROCESSOR is a section, with the keys NAME"),
        ("MODEL: {MASK_ON: True}\nMODEL: {}", "lines.yaml has a second MODEL on line 3"),
        ("MODEL:\n  RPN: {NMS_THRESH: 0.5}\n  RPN: {}", "second RPN on line 4"),
    ],
)
def test_a_mistake_in_a_file_that_is_based_on_a_dump_is_refused(dump, tmp_path, text, message):
    file = tmp_path / "five_lines.yaml"
    file.write_text(f"_BASE_: {dump(OWN).name}\nMODEL: {{MY_NET: {{WIDTH: 4}}}}")
    assert opened(file)["MODEL.MY_NET.WIDTH"] == 4
    file.write_text(f"_BASE_: config.yaml\n{text}")
    with pytest.raises(InputError, match=message):
        opened(file)


def test_an_upstream_setting_is_refused_only_where_this_build_would_ignore_it(dump, tmp_path):
    def train(file, *opts):
        return Settings.for_training(file, None, ["OUTPUT_DIR", tmp_path / "run", *opts], False)

    sigmoid = "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE"
    cosine = {"SOLVER.BASE_LR_END": 0.001, "SOLVER.LR_SCHEDULER_NAME": "WarmupCosineLR"}
    assert opened(dump(cosine))["SOLVER.BASE_LR_END"] == 0.001
    assert train(dump({"SOLVER.BASE_LR_END": 0.001})).cfg.SOLVER.BASE_LR_END == 0.001
    assert train(dump(cosine), "SOLVER.BASE_LR_END", "0").cfg.SOLVER.BASE_LR_END == 0
    for use, values in (opened, {sigmoid: True}), (train, cosine):
        if IS_UPSTREAM:
            assert use(dump(values))
        else:
            with pytest.raises(InputError, match=f"{next(iter(values))} is .* would ignore"):
                use(dump(values))


def test_pointrends_dump_points_to_its_module_and_opens_with_it(dump):
    point_rend = pytest.importorskip("detectron2.projects.point_rend")
    point_rend.add_pointrend_config(cfg := get_cfg())
    values = flatten(yaml.safe_load(cfg.dump())) | {"MODEL.POINT_HEAD.NUM_FC": 2}
    assert opened(dump(values))["MODEL.POINT_HEAD.NUM_FC"] == 2
    with imported([point_rend.__name__]):
        assert opened(dump(values))["MODEL.POINT_HEAD.IN_FEATURES"] == ("p2",)
    values |= {"MODEL.MASK_ON": True, "MODEL.ROI_MASK_HEAD.NAME": "PointRendOfOurOwn"}
    with pytest.raises(InputError, match="--import detectron2.projects.point_rend"):
        opened(dump(values))


def test_a_cfgnode_is_taken_whole_and_left_unchanged():
    cfg = get_cfg()
    cfg.MODEL.MY_NET = CfgNode({"WIDTH": 8})
    cfg.freeze()
    before = cfg.dump()
    settings = Settings.for_weights(cfg, None, ["MODEL.MY_NET.WIDTH", 4])
    settings.require("MODEL.ROI_HEADS.NUM_CLASSES", 2)
    assert (settings.cfg.MODEL.MY_NET.WIDTH, settings.cfg.MODEL.POSTPROCESSOR.NAME) == (4, "NMS")
    assert cfg.dump() == before


def test_a_gpus_half_precision_does_not_follow_onto_a_cpu(dump, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    half, path = {"MODEL.PRECISION": "float16"}, tmp_path / "model_0000001.pth"
    (tmp_path / "last_checkpoint").write_text(path.name)
    weights = seeded_model(config(STOCK)).state_dict()
    for device, resumed_in in ("cuda", "auto"), ("cpu", "float16"):
        write_checkpoint(
            path, weights, config(STOCK | half | {"MODEL.DEVICE": device}), list("abc")
        )
        assert Settings.for_weights(None, path).cfg.MODEL.PRECISION == "auto"
        resumed = Settings.for_training(None, None, ["OUTPUT_DIR", tmp_path], resume=True)
        assert resumed_in == resumed.cfg.MODEL.PRECISION
    assert opened(dump(half)).items() >= {"MODEL.PRECISION": "auto", "MODEL.DEVICE": "cpu"}.items()
    asked = ["MODEL.WEIGHTS", path, "MODEL.PRECISION", "float16"]
    assert opened(None, *asked)["MODEL.PRECISION"] == "float16"
    (tmp_path / "own.yaml").write_text(f"_BASE_: {FPN}\nMODEL: {{PRECISION: float16}}")
    assert opened(tmp_path / "own.yaml", "MODEL.WEIGHTS", path)["MODEL.PRECISION"] == "float16"
