"""The native backend's own tests of weights and priorities."""

import pytest

from tests.sglang.servers import serve_on_sglang
from tests.teams.test_shares import *  # noqa: F403


@pytest.fixture(scope="module")
def serve():
    """On one rank, since the ranks take no part in it."""
    return serve_on_sglang
