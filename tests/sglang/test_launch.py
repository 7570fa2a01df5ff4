"""Settings, checked against SGLang's real launcher without starting it."""

import argparse
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

import pytest

from omni.backends.sglang import arguments, internals, load, startup
from omni.backends.sglang.architectures import Architecture
from omni.backends.sglang.relay_messages import Launch
from omni.config import ServerConfig, read_config_file
from omni.errors import LaunchError
from tests.servers import context_for

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("sglang-*.yaml"))


@pytest.fixture(scope="module")
def parse():
    from sglang.srt.server_args import ServerArgs

    flags, parser = internals.launcher_flags(), argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)

    def parse(device="cuda", **settings):
        config = ServerConfig.from_options({"backend": "sglang", **settings})
        launch = Launch(config, "model", Architecture(), True, [], "")
        return parser.parse_args(arguments.command_line(launch, device, flags))

    return parse


def test_each_setting_reaches_sglang_under_its_own_name(parse):
    ours = {"tp": 4, "dtype": "float16", "load_format": "dummy", "trust_remote_code": True, "overlap": False}
    ours |= {"max_model_len": 900, "max_num_seqs": 7, "max_num_batched_tokens": 64, "kv_cache_tokens": 5000}
    passed = ["nnodes=2", "dist-init-addr=head:20000", "sleep_on_idle=false", "numa_node=0,1"]
    theirs = vars(parse("cuda:2", gpu_memory_utilization=0.7, sglang_arg=passed, **ours))
    expected = {"tp_size": 4, "dtype": "float16", "load_format": "dummy", "trust_remote_code": True}
    expected |= {"disable_overlap_schedule": True, "context_length": 900, "max_running_requests": 7}
    expected |= {"chunked_prefill_size": 64, "max_total_tokens": 5000, "mem_fraction_static": 0.7, "base_gpu_id": 2}
    expected |= {"nnodes": 2, "dist_init_addr": "head:20000", "sleep_on_idle": False, "numa_node": [0, 1]}
    assert {name: theirs[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("nnodes", "write KEY=VALUE"),
        ("nnode=2", "did you mean nnodes"),
        ("tensor_parallel_size=2", "use --tp"),
        ("pp_size=2", "would not see every layer"),
        ("data-parallel-size=2", "replicas"),
        ("sleep_on_idle=maybe", "true or false"),
        ("mem_fraction_static=0.5", "sets it to 0.7"),
    ],
)
def test_argument_that_cannot_work_is_refused_by_name(parse, argument, words):
    with pytest.raises(LaunchError, match=words):
        parse(sglang_arg=[argument], gpu_memory_utilization=0.7)


def test_every_name_that_is_guarded_is_one_of_sglangs():
    guarded = {*arguments._OUR_FLAGS, *(name for names in arguments._REFUSED.values() for name in names)}
    assert guarded - {action.dest for action in internals.launcher_flags().values()} == set()


def test_shipped_configs_are_accepted(parse):
    parsed = [parse(**read_config_file(path)) for path in CONFIGS]
    assert sorted((each.nnodes, each.tp_size) for each in parsed) == [(1, 8), (2, 16)]


def test_layer_that_the_model_lacks_is_refused_before_sglang_starts(tiny_llama):
    config = ServerConfig(model=str(tiny_llama), backend="sglang", capture_layers=[1, 5])
    with pytest.raises(LaunchError, match="--capture-layers: layer 5 is out of range"):
        load(context_for(config))


def test_random_weights_are_not_reported_as_the_checkpoints(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(startup, "RelayClient", Mock())
    monkeypatch.setattr(startup, "_try_one_token", Mock())
    monkeypatch.setattr("omni.backends.sglang.backend.residual_sites", lambda *_: {})  # the limits are a mock's
    config = ServerConfig(model=str(tiny_llama), backend="sglang", load_format="dummy")
    assert load(context_for(config)).info.revision == "dummy"


def test_other_version_is_refused_with_the_one_that_works(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.5.23")
    with pytest.raises(LaunchError, match=r"0\.5\.23 is installed, but the plugin works with 1\.0\.1"):
        internals.check_installation()


def test_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("omni-serve-absent").version)
    with pytest.raises(LaunchError, match=r"pip install '\.\[sglang\]'"):
        internals.check_installation()
