import pytest

from tests.qwen3_omni.checkpoint import save_tiny_omni
from tests.qwen3_omni.reference import OmniReference


@pytest.fixture(scope="session")
def tiny_omni(tmp_path_factory):
    return save_tiny_omni(tmp_path_factory.mktemp("qwen3_omni"))


@pytest.fixture(scope="session")
def omni_reference(tiny_omni):
    return OmniReference(tiny_omni)
