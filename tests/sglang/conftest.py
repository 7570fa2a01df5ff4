import pytest

from omni import Client
from tests.servers import wait_until
from tests.sglang.servers import LAYERS, SMALL_BUDGETS, Served

_SHARED_FLAGS = [*SMALL_BUDGETS, "--allow-watch", "--port", 0]


@pytest.fixture(scope="session")
def native_server(tiny_llama, tmp_path_factory):
    with Served(tiny_llama, tmp_path_factory.mktemp("native") / "log", *_SHARED_FLAGS) as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def sglang_server(tiny_llama, tmp_path_factory):
    flags = ["--backend", "sglang", "--capture-layers", ",".join(map(str, LAYERS))]
    # SGLang then admits more than its cache can hold to the end, and so has to retract.
    flags += ["--sglang-arg", "schedule_conservativeness=0.01"]
    with Served(tiny_llama, tmp_path_factory.mktemp("sglang") / "log", *_SHARED_FLAGS, *flags) as server:
        yield server.wait_ready()


@pytest.fixture(params=["native", "sglang"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def client(server):
    """Afterwards, nothing may be left running or reserved."""
    with Client(server.address, timeout=60) as client:
        yield client

        def is_idle():
            stats = client.stats()
            return not (stats.running or stats.waiting or stats.kv_tokens_used or stats.buffered_bytes)

        wait_until(is_idle)
