import shutil

import pytest

from omni import Client, Engine, LaunchError, OmniError, ServerError
from omni.transport.addresses import bindable
from omni.transport.security import generate_keys
from tests.servers import ANY_PORT


def test_only_a_client_with_authorised_keys_gets_in(tmp_path):
    ours, theirs, handed_out = (tmp_path / name for name in ("ours", "theirs", "handed-out"))
    generate_keys(ours)
    generate_keys(theirs)
    assert (ours / "server.key_secret").stat().st_mode & 0o077 == 0
    with pytest.raises(OmniError, match="never overwritten"):
        generate_keys(ours)
    handed_out.mkdir()
    for name in ("server.key", "client.key_secret"):
        shutil.copy(ours / name, handed_out)

    with Engine(backend="fake", zmq=ANY_PORT, zmq_keys=ours) as engine:
        with Client(engine.address, keys=handed_out) as client:
            assert len(client.generate("x", max_tokens=2).token_ids) == 2
        with pytest.raises(ServerError, match="refused the handshake: if it runs with --zmq-keys"):
            Client(engine.address)
        for _ in ("the wrong server key", "the right one, but a stranger's own"):
            with pytest.raises(ServerError, match="refused the handshake: check that `keys`"):
                Client(engine.address, keys=theirs)
            shutil.copy(ours / "server.key", theirs)
        assert engine.stats().clients == 1


@pytest.mark.parametrize("address", ["tcp://*:1", "tcp://0.0.0.0:1", "tcp://[::]:1", "tcp://eth0:1"])
def test_an_address_beyond_loopback_needs_keys_or_consent(address):
    with pytest.raises(LaunchError, match=r"--zmq-keys.*--insecure"):
        bindable(address, may_leave_loopback=False)
    assert bindable(address, may_leave_loopback=True) == address


def test_a_socket_path_is_never_taken_from_a_file_or_a_live_server(tmp_path):
    notes = tmp_path / "notes"
    notes.write_text("keep")
    with pytest.raises(LaunchError, match="not a socket"):
        Engine(backend="fake", zmq=f"ipc://{notes}")
    assert notes.read_text() == "keep"
    with Engine(backend="fake", zmq=f"ipc://{tmp_path}/s") as first:
        with pytest.raises(LaunchError, match="already in use"):
            Engine(backend="fake", zmq=first.address)
        Client(first.address).close()
