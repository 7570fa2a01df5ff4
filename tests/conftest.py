import gc
import shutil

import pytest

from omni import Engine
from tests.forking import forking

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDRESS_BAR_POPUPS = "WebUIOmniboxPopup,WebUIOmniboxAimPopup"  # each window would spend a second on rendering them


def pytest_configure():
    gc.set_threshold(50_000)  # a full collection walks all of torch and transformers, and a worker would run hundreds


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="module", autouse=True)
def collected_garbage():
    """Frees a file's closed servers. What survives is mostly libraries, which no later collection then walks."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def forked_children():
    with forking("tests.preloaded"):
        yield


@pytest.fixture(scope="session")
def serve():
    """Starts a server. The tests that use it run on SGLang too, where `tests/sglang/conftest.py` replaces it."""
    from tests.servers import serve_in_thread

    return serve_in_thread


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_reference(tiny_llama):
    from tests.tiny_models import Reference

    return Reference(tiny_llama)


@pytest.fixture(scope="session")
def tiny(tiny_llama):
    """A real server for the tiny Llama. Tests that share it must leave nothing running."""
    with Engine(tiny_llama, device="cpu", max_num_batched_tokens=32, allow_watch=True) as engine:
        yield engine


@pytest.fixture(scope="session")
def smollm():
    with Engine(SMOLLM, device="cpu", allow_watch=True, allow_load=True) as engine:
        yield engine


@pytest.fixture(scope="session")
def smollm_reference():
    from tests.tiny_models import Reference

    return Reference(SMOLLM)


@pytest.fixture(scope="module")
def chromium():
    """Launches the browser that `install_browser.sh` provides, with these flags too."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        yield lambda *flags: playwright.chromium.launch(
            executable_path=path or playwright.chromium.executable_path,
            args=["--disable-gpu", "--disable-quic", f"--disable-features={ADDRESS_BAR_POPUPS}", *flags],
        )


@pytest.fixture(scope="module")
def browser(chromium):
    return chromium()
