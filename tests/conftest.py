import logging
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
os.environ["HF_HUB_OFFLINE"] = "1"  # no test downloads anything
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers share the cores


@pytest.fixture(scope="session", autouse=True)
def alike_with_a_gpu():
    """With a GPU, tests run on it, but start from the bundled model and not the model zoo's.

    Child processes, which no patch reaches, do not see it.
    """
    import torch
    from iopath.common.file_io import HTTPURLHandler
    from support import TINY

    def refuse(handler, url, **options):
        pytest.fail(f"A test would download {url}")

    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")  # CUDA reads the variable once, as it starts
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("relation_rcnn.checkpoints.settings.default_config_file", lambda _: TINY)
        patch.setattr(HTTPURLHandler, "_get_local_path", refuse)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds the public datasets aquarium, bccd, coco and voc5."""
    folder = Path(os.environ.get("RELATION_RCNN_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public datasets are not here: set RELATION_RCNN_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    from support import write_shapes

    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def outlined_shapes(tmp_path_factory):
    """Shapes with masks and keypoints."""
    from support import write_shapes

    return write_shapes(tmp_path_factory.mktemp("outlined"), outlines=True)


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """The folder of a default run on `shapes`."""
    from support import SMALL_INPUT, run

    output = tmp_path_factory.mktemp("run")
    assert run("train", "--data", shapes, "--output", output, "--epochs", 12, SMALL_INPUT) == 0
    return output


@pytest.fixture(scope="session")
def detector():
    """The bundled model."""
    from relation_rcnn import Detector

    return Detector(opts=["MODEL.PRECISION", "float32", "MODEL.DEVICE", "cpu"])


@pytest.fixture(params=["AVX-512", "AVX2", "plain kernels, as on a GPU"])
def kernels(request, monkeypatch):
    """The paths that each kind of hardware takes, whatever this machine has."""
    monkeypatch.setattr("torch.backends.mkldnn.enabled", request.param.startswith("AVX"))
    monkeypatch.setattr("relation_rcnn.kernels.onednn.AVX512", request.param == "AVX-512")
    monkeypatch.setattr("relation_rcnn.kernels.onednn.is_intel", lambda: False)
    monkeypatch.setattr("relation_rcnn.speed.winograd.MIN_CHANNELS", 8)  # test models are narrow
    monkeypatch.setattr("relation_rcnn.speed.winograd.MIN_PIXELS", 50)


@pytest.fixture(autouse=True)
def detectron2_logger():
    """Detectron2's `default_setup` takes its logger over for the whole process. Undo that."""
    logger = logging.getLogger("detectron2")
    before = logger.level, logger.propagate, logger.handlers[:]
    yield
    logger.setLevel(before[0])
    logger.propagate, logger.handlers = before[1:]
