"""The commands of the README and the guides, as a reader would type them. Only the ports are changed.

Each test unpacks all of its page's blocks, so a new block fails until it is run.
`test_docs.py` runs the blocks that need no launch, and `trainers/test_trl.py` the guide to reinforcement learning.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
import wave
from contextlib import ExitStack
from pathlib import Path

import datasets
import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from omni import Client
from tests.http.support import Http
from tests.media.files import audio_file
from tests.media.speech import RATE, said
from tests.servers import ROOT, launch, wait_until

pytestmark = pytest.mark.slow

ADDRESS = "tcp://127.0.0.1:5555"
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def blocks(page):
    return re.findall(r"```\w+\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


class Terminal:
    """A command that serves stays running, until the next such command or the test's end."""

    def __init__(self, servers, monkeypatch):
        self.server = None
        self._servers, self._monkeypatch = servers, monkeypatch

    def connected(self, text):
        return text.replace(ADDRESS, self.server.address) if self.server else text

    def type(self, block):
        """Returns what the commands printed."""
        return "".join(map(self._run, block.splitlines()))

    def _run(self, line):
        match shlex.split(line.replace("0.0.0.0:5555", "0.0.0.0:*"), comments=True):
            case ["pip", "install", target]:  # `tests/e2e/test_install.py` installs
                assert target in (".", *(f".[{extra}]" for extra in EXTRAS))
            case ["omni", "serve", *flags] | ["python", "launch.py", *flags]:
                self._servers.close()
                self.server = self._servers.enter_context(launch(*flags))
            case ["export", assignment, *_]:
                name = assignment.partition("=")[0]
                self._monkeypatch.setenv(name, self._shell(f"{line}; printf %s ${name}"))
            case _:
                return self._shell(line)
        return ""

    def _shell(self, line):
        return subprocess.check_output(["bash", "-c", self.connected(line)], text=True)


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with ExitStack() as servers:
        yield Terminal(servers, monkeypatch)


def test_the_readme_starts_a_server(terminal):
    targets, commands, _, _ = blocks("README.md")
    assert [line.split()[:2] for line in targets.splitlines()] == [["make", "demo"], ["make", "test"]]
    assert "Paris" in terminal.type(f"python {shlex.quote(str(ROOT / 'examples/demo.py'))}")  # what `make demo` runs
    assert "layer final" in terminal.type(commands)
    assert Http(terminal.server.url).respond("/lens").status == 200


def test_the_training_guide_harvests_for_each_trainer(terminal):
    for_probe, reading, for_autoencoder, _, for_draft = blocks("docs/guides/training.md")
    reviews = [{"text": "The soup was cold.", "label": 0}, {"text": "The staff were kind.", "label": 1}]
    for name in "reviews.jsonl", "prompts.jsonl":
        Path(name).write_text("".join(json.dumps(each) + "\n" for each in reviews))
    Path("corpus.txt").write_text("The soup was cold, but the staff were kind.\n" * 30)
    terminal.type(for_probe + for_autoencoder + for_draft)
    exec(reading, names := {})
    assert names["states"].shape == (2, 576) and names["labels"].tolist() == [0, 1]
    assert len(datasets.load_from_disk("activations")) == 2
    assert len(list(Path("eagle").rglob("*.safetensors"))) == 2


def test_the_monitoring_guide_logs_watches_and_steers(terminal):
    config, watching, steering = blocks("docs/guides/monitoring.md")
    save_file({"weight": np.zeros(576, np.float32), "bias": np.array(3, np.float32)}, "probe.safetensors")
    np.save("direction.npy", np.ones(576, np.float32))
    Path("monitored.yaml").write_text(config)
    terminal.type("omni serve --config monitored.yaml --allow-watch")
    command = [sys.executable, "-u", "-c", terminal.connected(watching)]
    with Path("watched").open("w") as output, subprocess.Popen(command, stdout=output) as watcher:
        try:
            wait_until(lambda: exec(terminal.connected(steering), {}) or "[3." in Path("watched").read_text())
        finally:
            watcher.kill()
    assert "negative" in Path("audit.jsonl").read_text()


def test_the_operating_guide_opens_a_server_only_to_holders_of_its_keys(terminal):
    checking, opening = blocks("docs/guides/operating.md")
    assert "tuned" in terminal.type(checking)
    terminal.type(opening)
    url, address = (each.replace("0.0.0.0", "127.0.0.1") for each in (terminal.server.url, terminal.server.address))
    assert [Http(url, key).respond("/metrics").status for key in ("wrong", os.environ["OMNI_API_KEY"])] == [401, 200]
    with Client(address, keys="keys") as client:
        assert client.generate("Hello", max_tokens=1).token_ids


def test_the_speech_guide_answers_aloud_with_its_changed_stage(terminal):
    serving, asking, thinker = blocks("docs/guides/speech.md")
    config = yaml.safe_load((ROOT / "configs/voice.yaml").read_text())
    config["stages"][1:2] = yaml.safe_load(thinker)
    Path("configs").mkdir()
    Path("configs/voice.yaml").write_text(yaml.safe_dump(config))
    Path("question.wav").write_bytes(audio_file(said("What is the capital of France?"), RATE))
    assert "Paris" in terminal.type(serving + asking)
    with wave.open("answer.wav") as answer:
        assert answer.getnframes() > answer.getframerate()
