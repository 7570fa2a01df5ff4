import json
import shutil
from functools import cache

import pytest

from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """An architecture's checkpoint, shared between tests."""
    return cache(lambda architecture: save_tiny_model(architecture, tmp_path_factory.mktemp(architecture)))


@pytest.fixture
def altered(tiny, tmp_path):
    """A private copy of a tiny checkpoint, with keys of its config.json replaced."""

    def copy(architecture, **changes):
        folder = shutil.copytree(tiny(architecture), tmp_path / architecture)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    return copy
