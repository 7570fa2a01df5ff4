import json
from types import SimpleNamespace

import pytest

from omni import Engine
from omni.cli import main


@pytest.fixture(scope="session")
def fake():
    with Engine("fake", backend="fake", max_model_len=512) as engine:
        yield engine


@pytest.fixture
def write_rows(tmp_path):
    def write(values, column="text"):
        path = tmp_path / "input.jsonl"
        path.write_text("".join(json.dumps({column: value}) + "\n" for value in values))
        return path

    return write


@pytest.fixture
def harvest(tmp_path, capsys):
    """Runs `omni harvest` in this process. Its `status` is the exit status, or the message that it exits with."""

    def run(server, source, *flags, out=tmp_path / "out"):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, ["harvest", source, "--out", out, "--connect", server.address, *flags])))
        return SimpleNamespace(status=exit_info.value.code, out=out, log=capsys.readouterr().err)

    return run
