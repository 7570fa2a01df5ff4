"""More than one rank, on one node and on two."""

import os
import socket

import numpy as np
import pytest
import torch

from omni import Capture, Client, Lora, Steer
from tests.e2e import test_sites
from tests.model_types import assert_like_transformers, load_reference, save_tiny_type
from tests.servers import wait_until
from tests.sglang.servers import LAYERS, SMALL_BUDGETS, Served, assert_states, is_gone, prompt_of, serve_on_sglang

TWO_RANKS = ["--backend", "sglang", "--tp", 2, "--no-http", *SMALL_BUDGETS[:-2]]


def assert_rows_come_once(server, layers, reference):
    prompts = [prompt_of(length, length) for length in (70, 9, 70)]
    with Client(server.address, timeout=60) as client:
        results = list(client.map(prompts, max_tokens=6, ignore_eos=True, capture=Capture(layers)))
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == reference.greedy(prompt, 6)
        assert_states(result, reference, range(len(prompt) + 5))


def test_two_ranks_give_the_same_rows_once_and_end_with_a_killed_server(
    tiny_llama, tiny_reference, tmp_path, monkeypatch
):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "|".join(two_cores()))
    with Served(tiny_llama, tmp_path / "log", *TWO_RANKS, "--capture-layers", "all,final") as server:
        assert_rows_come_once(server.wait_ready(), [*LAYERS, 2], tiny_reference)
        assert len(server.schedulers()) == 2
        processes = server.descendants()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, processes)), 10)


def test_second_node_joins_with_the_same_command_and_ends_with_the_first(
    tiny_llama, tiny_reference, tmp_path, monkeypatch
):
    # The nodes meet through a file, since torch's rendezvous would listen on every interface.
    monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tmp_path}/ranks")
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "|".join(two_cores()))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [*TWO_RANKS, "--capture-layers", "verified", "--sglang-arg", "nnodes=2"]
    flags += ["--sglang-arg", f"dist_init_addr=127.0.0.1:{port}"]
    with (
        Served(tiny_llama, tmp_path / "0.log", *flags, "--sglang-arg", "node_rank=0") as first,
        Served(tiny_llama, tmp_path / "1.log", *flags, "--sglang-arg", "node_rank=1") as second,
    ):
        second.wait_for_line("this node has joined")
        assert_rows_come_once(first.wait_ready(), [4, "final"], tiny_reference)
        with Client(first.address, timeout=60) as client:
            test_sites.test_an_edit_at_each_kind_of_site_equals_the_same_by_hooks((client, load_reference(tiny_llama)))
        assert len(first.schedulers()) == len(second.schedulers()) == 1
        processes = first.descendants() + second.descendants()
        first.process.terminate()
        assert first.process.wait(20) == 0
        second.process.wait(30)
        wait_until(lambda: all(map(is_gone, processes)), 10)


def test_a_head_of_the_second_rank_is_ablated_and_split_neurons_come_back_whole(tiny_llama):
    def ablate(rows):
        rows[:, 48:] = 0
        return rows

    steer, capture = Steer("z.1", np.zeros(16), mode="replace", heads=[3]), Capture(["z.1", "mlp_act.1", "mlp_act.3"])
    with serve_on_sglang(model=str(tiny_llama), tp=2, capture_layers=["z.1", "mlp_act"]) as client:
        result = client.generate(prompt_of(40, 0), steer=steer, capture=capture, max_tokens=5, ignore_eos=True)
    model = load_reference(tiny_llama)
    assert result.hidden["mlp_act.1"].shape == (44, model.config.intermediate_size)
    test_sites.assert_like_hooks(result, model, {"z.1": ablate})


def leave_heads_unpadded():
    """As on a GPU, where ranks that outnumber the heads of keys each hold a copy."""
    import sglang.srt.configs.update_config as padding

    padding.adjust_config_with_unaligned_cpu_tp.__code__ = (lambda config, *_: config).__code__


@pytest.mark.parametrize("prepare", [None, ["tests.sglang.test_ranks:leave_heads_unpadded"]], ids=["padded", "copied"])
def test_one_head_of_keys_on_two_ranks_is_one_head(tmp_path, prepare):
    folder = save_tiny_type("llama", tmp_path, num_key_value_heads=1)
    with serve_on_sglang(prepare, model=str(folder), tp=2) as client:
        assert (client.info().heads["k.0"], client.info().heads["q.0"]) == (1, 4)
        test_sites.test_an_edit_at_each_kind_of_site_equals_the_same_by_hooks((client, load_reference(folder)))


def test_an_adapter_fits_the_sizes_that_sglang_pads(tmp_path):
    folder = save_tiny_type("llama", tmp_path, num_key_value_heads=1, intermediate_size=96)
    merged, rng, down, up = load_reference(folder), np.random.default_rng(0), {}, {}
    for name, product in ((name, each) for name, each in merged.named_modules() if name.endswith("_proj")):
        down[name] = rng.normal(0, 0.2, (2, product.in_features)).astype(np.float32)
        up[name] = rng.normal(0, 0.2, (product.out_features, 2)).astype(np.float32)
        product.weight.data += torch.from_numpy(up[name] @ down[name])
    with serve_on_sglang(model=str(folder), tp=2, allow_load=True, sglang_arg=["enable_lora=true"]) as client:
        client.load("all", Lora(down, up))
        result = client.generate(prompt_of(20, 0), lora="all", max_tokens=3, ignore_eos=True, capture=Capture([1, 3]))
    assert_like_transformers(result, merged)


def two_cores():
    cores = sorted(os.sched_getaffinity(0))
    return [str(cores[0]), str(cores[-1])]
