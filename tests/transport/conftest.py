import pytest

from omni import Engine
from tests.servers import ANY_PORT


@pytest.fixture(scope="package")
def server():
    """Its windows hold about 30 rows of all layers."""
    options = {"stream_window_mb": 0.02, "lease_s": 2, "watch_stall_s": 1, "max_message_mb": 1, "max_num_seqs": 8}
    with Engine(backend="fake", zmq=ANY_PORT, allow_watch=True, **options) as engine:
        yield engine
