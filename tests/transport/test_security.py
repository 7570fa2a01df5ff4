import shutil

import pytest
import yaml

from omni import Client, Engine, LaunchError, OmniError, ServerError
from omni.cli import main
from omni.transport.security import bindable, generate_keys
from tests.http.support import Http
from tests.pipeline.support import stage
from tests.servers import ANY_PORT, launch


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
        with pytest.raises(ServerError, match="refused the handshake: if it has --zmq-keys, pass `keys` or --keys"):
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


def test_the_api_key_is_needed_over_zmq_too(tmp_path, monkeypatch):
    monkeypatch.delenv("OMNI_API_KEY", raising=False)
    generate_keys(tmp_path)
    with Engine(backend="fake", zmq=ANY_PORT, zmq_keys=tmp_path, api_key="sésame") as engine:
        for key in None, "", "sesame":
            with pytest.raises(ServerError, match="API key is missing or wrong"):
                Client(engine.address, keys=tmp_path, api_key=key)
        assert engine.stats().clients == 1
        monkeypatch.setenv("OMNI_API_KEY", "sésame")
        for key in None, "sésame":
            with Client(engine.address, keys=tmp_path, api_key=key) as client:
                assert len(client.generate("x", max_tokens=2).token_ids) == 2


def test_a_pipelines_key_guards_its_port_and_its_stages_ports(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("s")
    own = {"backend": "fake", "zmq": f"ipc://{folder}/model"}
    with Engine(backend="fake", api_key="inner") as engine:
        stages = [
            stage("own", "Generate", **own),
            stage("other", "Generate", address=engine.address, api_key="inner"),
        ]
        (folder / "config.yaml").write_text(yaml.safe_dump({"stages": stages}))
        monkeypatch.setenv("OMNI_API_KEY", "outer")
        with launch("--config", folder / "config.yaml") as server:
            monkeypatch.delenv("OMNI_API_KEY")
            assert Http(server.url, "outer").post("/v1/completions", prompt="x", max_tokens=2)["choices"]
            for address in server.address, own["zmq"]:
                command = ["run", "x", "--connect", address]
                for flags, is_admitted in ([], False), (["--api-key", "inner"], False), (["--api-key", "outer"], True):
                    with pytest.raises(SystemExit) as exit_info:
                        main(command + flags)
                    assert exit_info.value.code == 0 if is_admitted else "API key" in exit_info.value.code
