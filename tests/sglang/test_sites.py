"""The native backend's own tests of sites, on one rank and on two."""

import pytest

from tests.e2e.test_sites import *  # noqa: F403
from tests.model_types import CRAMPED, load_reference, save_tiny_type
from tests.servers import wait_until_idle


# One for each way in which SGLang's blocks keep their stream, and each place of their norms.
@pytest.fixture(scope="module", params=["qwen3", "qwen3_moe", "gemma3_text", "gpt2", "olmo2"])
def served(request, serve, tmp_path_factory):
    folder = save_tiny_type(request.param, tmp_path_factory.mktemp(request.param))
    with serve(model=str(folder), **CRAMPED) as client:
        yield client, load_reference(folder)
        wait_until_idle(client)
