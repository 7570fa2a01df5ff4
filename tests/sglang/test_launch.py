"""Settings, checked against SGLang's real launcher without starting it."""

import argparse
from importlib import metadata
from pathlib import Path

import pytest

from omni.backends.sglang import arguments, engine, load
from omni.backends.sglang.relay_messages import Launch
from omni.config import ServerConfig, read_config_file
from omni.errors import LaunchError
from tests.servers import context_for
from tests.sglang.servers import serve_on_sglang

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("sglang-*.yaml"))


@pytest.fixture(scope="module")
def parse():
    from sglang.srt.server_args import ServerArgs

    flags, parser = engine.launcher_flags(), argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)

    def parse(device="cuda", **settings):
        config = ServerConfig.from_options({"backend": "sglang", **settings})
        launch = Launch(config, "model", True, (), "")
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
        ("model_impl=transformers", "only SGLang's own models"),
        ("sleep_on_idle=maybe", "true or false"),
        ("mem_fraction_static=0.5", "sets it to 0.7"),
    ],
)
def test_argument_that_cannot_work_is_refused_by_name(parse, argument, words):
    with pytest.raises(LaunchError, match=words):
        parse(sglang_arg=[argument], gpu_memory_utilization=0.7)


def test_every_name_that_is_guarded_is_one_of_sglangs():
    guarded = {*arguments._OUR_FLAGS, *(name for names in arguments._REFUSED.values() for name in names)}
    assert guarded - {action.dest for action in engine.launcher_flags().values()} == set()


def test_shipped_configs_are_accepted(parse):
    parsed = [parse(**read_config_file(path)) for path in CONFIGS]
    assert sorted((each.nnodes, each.tp_size) for each in parsed) == [(1, 8), (2, 16)]


@pytest.mark.parametrize(
    ("name", "words"),
    [(5, "layer 5 is out of range"), ("z.4", "blocks are 0 to 3"), ("model.layers.0.mlp", "is unknown: list numbers")],
)
def test_what_no_model_of_this_depth_has_is_refused_before_sglang_starts(tiny_llama, name, words):
    config = ServerConfig(model=str(tiny_llama), backend="sglang", capture_layers=[1, name])
    with pytest.raises(LaunchError, match=f"--capture-layers: .*{words}"):
        load(context_for(config))


@pytest.mark.parametrize("name", ["router_logits.1", "router_logits"])
def test_a_site_that_the_check_does_not_find_is_refused_by_name(tiny_llama, name):
    words = f"'{name}' could not be verified.* verified: attn_in, q, k"
    with pytest.raises(LaunchError, match=words), serve_on_sglang(model=str(tiny_llama), capture_layers=[1, name]):
        pass


def test_a_kind_lists_its_site_in_every_block_and_random_weights_are_not_the_checkpoints(tiny_llama):
    listed = ["z", "blocks.1.hook_mlp_out", "resid_post.0"]
    with serve_on_sglang(model=str(tiny_llama), load_format="dummy", capture_layers=listed) as client:
        info = client.info()
    assert list(info.sites) == ["z.0", "resid_post.0", "resid_pre.1", "z.1", "mlp_out_post.1", "z.2", "z.3"]
    assert (info.layers, info.revision) == ([1], "dummy")


def test_other_version_is_refused_with_the_one_that_works(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.5.23")
    with pytest.raises(LaunchError, match=r"0\.5\.23 is installed, but the plugin works with 1\.0\.1"):
        engine.check_installation()


def test_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("omni-serve-absent").version)
    with pytest.raises(LaunchError, match=r'pip install "\.\[sglang\]"'):
        engine.check_installation()
