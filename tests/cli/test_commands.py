import json
import subprocess
import sys
import tomllib

import pytest
import safetensors.numpy
from typer.testing import CliRunner

from omni import Engine, LaunchError, Program, __version__
from omni.cli import app
from omni.config import read_config_file
from tests.gradients.support import expected_for, logit_difference
from tests.hooked_sites import is_like_autograd
from tests.model_types import save_tiny_type
from tests.servers import ROOT, launch
from tests.tiny_models import assert_rows_match

OMNI = [sys.executable, "-m", "omni"]


def omni(*arguments):
    return subprocess.run([*OMNI, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


def test_run_shows_shapes_and_saves_states(tiny, tiny_reference, tmp_path):
    out = tmp_path / "states.safetensors"
    shown = omni("run", "Hello", "--layers", "0, -1,final", "--max-tokens", 3, "--out", out, "--connect", tiny.address)
    assert shown.splitlines()[-3:] == [f"layer {layer}: (7, 64) float32" for layer in (0, -1, "final")]
    saved = safetensors.numpy.load_file(out)
    assert saved["token_ids"].tolist() == tiny_reference.greedy(list(b"Hello"), 3)
    assert saved["positions"].tolist() == list(range(7))
    assert_rows_match(saved["hidden.final"], tiny_reference.states([*b"Hello", *saved["token_ids"][:2]])["final"])


def test_run_takes_a_programs_file_or_its_name(tmp_path):
    def doubling(sites):
        sites["twice"] = 2 * sites[1]

    path, out = tmp_path / "twice, layer 1.safetensors", tmp_path / "states.safetensors"
    Program(doubling).save(path)
    with launch("--backend", "fake", "--no-http", "--programs", f"doubling={path}") as server:
        for given in (path, "doubling"):
            omni("run", "Hi", "--program", given, "--layers", "twice,1", "--out", out, "--connect", server.address)
            saved = safetensors.numpy.load_file(out)
            assert len(saved["hidden.1"]) == 33 and (saved["hidden.twice"] == 2 * saved["hidden.1"]).all()
            out.unlink()


def test_run_saves_gradients_beside_the_states(tiny, tiny_reference, tmp_path):
    Program(logit_difference).save(program := tmp_path / "metric.safetensors")
    out = tmp_path / "states.safetensors"
    flags = ["Hello", "--program", program, "--gradient-of", "metric", "--max-tokens", 2, "--connect", tiny.address]
    shown = omni("run", *flags, "--layers", 1, "--out", out)
    assert shown.splitlines()[-1] == "gradient of layer 1: (6, 64) float32"
    expected = expected_for(tiny_reference.model, tiny.generate("Hello", max_tokens=2))
    assert is_like_autograd(safetensors.numpy.load_file(out)["gradients.1"], expected[1])
    assert "--gradient-of needs --layers" in CliRunner().invoke(app, ["run", *map(str, flags)]).output


def test_bench_runs_the_five_workloads():
    with Engine(backend="fake") as engine:
        lines = omni("bench", "--layers", "1,2", "--json", "--connect", engine.address).splitlines()
        assert engine.stats().cached_tokens == 31 * 384
    assert [json.loads(line)["workload"] for line in lines] == ["single", "uniform", "mixed", "harvest", "prefix"]


def test_watch_prints_other_clients_requests(tiny):
    command = [*OMNI, "watch", "--layers", "2", "--topic", "cli", "--count", "1", "--connect", tiny.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watcher:
        assert "watching" in watcher.stderr.readline()
        result = tiny.generate("abc", max_tokens=2, ignore_eos=True, topic="cli")
        lines = [json.loads(line) for line in watcher.stdout]
    assert [(line["request_id"], line["positions"], len(line["norms"]["2"])) for line in lines] == [
        (result.request_id, [0, 1, 2], 3),
        (result.request_id, [3], 1),
    ]


def test_keygen_writes_both_pairs(tmp_path):
    omni("keygen", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        f"{name}.{kind}" for name in ("server", "client") for kind in ("key", "key_secret")
    }


def test_version_is_the_packages():
    assert __version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert omni("--version") == f"omni {__version__}\n"


@pytest.mark.parametrize("command", [[], ["serve"], ["harvest"]])
def test_short_flag_shows_the_help(command):
    short, long = (CliRunner().invoke(app, [*command, flag]) for flag in ("-h", "--help"))
    assert (short.exit_code, short.output) == (0, long.output)


@pytest.mark.parametrize(
    ("model_type", "implementation", "more"),
    [
        ("llama", "tuned", "mlp_act (128 wide)"),
        ("lfm2", "batched", "MB a request"),
        ("bloom", "plain", 'as "batched", since'),
    ],
)
def test_check_says_how_a_model_would_be_served_from_its_config_alone(tmp_path, model_type, implementation, more):
    (save_tiny_type(model_type, tmp_path) / "model.safetensors").unlink()
    result = CliRunner().invoke(app, ["check", str(tmp_path), "--load-format", "dummy"], catch_exceptions=False)
    lines = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert lines["implementation"] == implementation
    assert 0 < float(lines["error against transformers"].split()[2]) < 1e-4
    assert more in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "--api-key", "a", "--api-key=b"], "--api-key is given 2 times"),
        (["serve", "--config", "a.yaml", "--config", "b.yaml"], "--config is given 2 times"),
        (["serve", "--http", "--no-http"], "--http/--no-http is given 2 times"),
        (["harvest", "in.txt", "--out", "out", "--layers", "1", "--layers", "2"], "--layers is given 2 times"),
        (["run", "x", "--media-option", "split=true", "--media-option", "split=false"], "sets a key twice"),
    ],
)
def test_a_flag_that_cannot_repeat_is_refused_twice(arguments, words):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2 and words in result.output


def test_a_key_that_a_config_file_sets_twice_is_refused(tmp_path):
    (path := tmp_path / "config.yaml").write_text("a: &base {x: 1, y: 2}\nb: {<<: *base, x: 3}\n")
    assert read_config_file(path)["b"] == {"x": 3, "y": 2}
    for text in "api_key: a\napi_key: b\n", "monitors:\n  - {action: stop, action: log}\n":
        path.write_text(text)
        with pytest.raises(LaunchError, match="is set again on line 2"):
            read_config_file(path)


@pytest.mark.parametrize("text", ["api_key: sk-secret: 1", "api_key: 'sk-secret\nport: 1", "{api_key: sk-secret, port"])
def test_the_error_for_a_broken_config_does_not_quote_the_api_key(text, tmp_path):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(LaunchError, match="line 1") as refusal:
        read_config_file(path)
    assert "secret" not in str(refusal.value)
