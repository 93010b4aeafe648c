import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds the public datasets aquarium, bccd, coco and voc5."""
    folder = Path(os.environ.get("RELATION_RCNN_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public datasets are not here: set RELATION_RCNN_DATA to their folder")
    return folder
