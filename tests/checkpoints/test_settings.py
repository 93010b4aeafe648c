"""Each source of a setting wins over the ones before it."""

import pytest
from support import FPN, config, seeded_model

from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.checkpoints.settings import LIMIT, Settings


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path, cfg = tmp_path_factory.mktemp("run") / "model_0000001.pth", config({LIMIT: 20})
    write_checkpoint(path, seeded_model(cfg).state_dict(), cfg, list("abc"))
    path.with_name("last_checkpoint").write_text(path.name)
    return str(path)


def limit(settings):
    return settings.cfg.TEST.DETECTIONS_PER_IMAGE


def test_precedence(stored, tmp_path):
    file = tmp_path / "own.yaml"
    file.write_text(f"_BASE_: {FPN}\nTEST:\n  DETECTIONS_PER_IMAGE: 10")
    assert limit(Settings()) == 100
    assert limit(Settings.for_weights(str(file), stored)) == 10
    assert limit(Settings.for_weights(None, stored)) == 20
    run = ["OUTPUT_DIR", stored.rpartition("/")[0]]
    assert limit(Settings.for_training(str(file), None, run, resume=True)) == 20
    for opts, expected in ([], (20, 300)), ([LIMIT, "30"], (30, 0)):
        settings = Settings.for_weights(None, stored, opts)
        settings.fit_to_crowds(200)
        assert (limit(settings), settings.cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE) == expected
