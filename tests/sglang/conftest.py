import pytest

from omni import Client
from tests.servers import wait_until
from tests.sglang.servers import LAYERS, SMALL_BUDGETS, Served, serve_on_sglang

_SHARED_FLAGS = [*SMALL_BUDGETS, "--allow-watch", "--port", 0]


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("native")])
    items[:] = [item for item in items if not item.get_closest_marker("native")]


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def serve(request):
    def serve(**options):
        adapters = {"sglang_arg": ["enable_lora=true"]} if options.get("allow_load") else {}
        return serve_on_sglang(tp=request.param, **adapters | options)

    return serve


@pytest.fixture(scope="module")
def tiny(serve, tiny_llama):
    with serve(model=str(tiny_llama), max_num_batched_tokens=32, allow_watch=True) as client:
        yield client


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
