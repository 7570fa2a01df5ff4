import functools

import pytest

from tests.speech.checkpoints import SAVERS


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: SAVERS[family](tmp_path_factory.mktemp(family)))
