import pytest

from omni import Client
from tests.servers import ROOT, launch, wait_until_idle


@pytest.fixture(scope="session")
def server():
    """configs/voice.yaml with its real models, launched as a user would."""
    with launch("--config", ROOT / "configs/voice.yaml") as process:
        yield process


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client
        wait_until_idle(client)
