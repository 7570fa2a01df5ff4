"""What a GPU relies on, checked without one."""

from threading import current_thread

import numpy as np
import pytest
import torch

from omni import Capture, Features, LaunchError, ServerError, Steer
from omni.backends import native
from omni.kernels import plain
from omni.kernels.interface import KVCache
from omni.models.tuned.decoder import TunedDecoder
from omni.options.sampling import Sampling
from omni.program import operations
from omni.program.compile import compile_capture, compile_steer
from omni.program.computation import Computation
from omni.program.device import Device
from omni.program.model_sites import ModelSites
from omni.runner.graphs import Graphs
from omni.runner.inputs import Padding
from omni.runner.replays import Replays
from omni.runner.runner import ModelRunner
from omni.runner.torch_device import TorchDevice
from scheduling.core.running import SchedulerConfig
from scheduling.core.scheduler import Scheduler
from scheduling.delivery.outbox import Channel, Outbox
from scheduling.delivery.reader import Reader
from scheduling.request import RequestState
from tests.kernels.reference import ReferenceKernels
from tests.native.simulated_gpu import Rig
from tests.servers import serve_in_thread, wait_until_idle
from tests.tiny_models import assert_rows_match

GPU_SHAPED = {"device": "cpu", "overlap": True, "static_decode": True}


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("include_last", [False, True])
def test_a_request_that_stops_while_its_next_step_runs_gets_nothing_extra(tiny_llama, tiny_reference, include_last):
    prompt = list(b"overlap")
    greedy = tiny_reference.greedy(prompt, 6)
    count = greedy.index(greedy[3]) + 1
    with serve_in_thread(model=str(tiny_llama), **GPU_SHAPED) as client:
        capture = Capture([2], include_last=include_last)
        result = client.generate(prompt, stop_token_ids=[greedy[3]], ignore_eos=True, logprobs=0, capture=capture)
        wait_until_idle(client)
        assert client.stats().computed_tokens == len(prompt) + count  # the step past the stop did run
    assert (result.token_ids, len(result.logprobs), result.finish_reason) == (greedy[:count], count, "stop")
    assert_rows_match(result.hidden[2], tiny_reference.states(prompt + greedy[: count - 1 + include_last])[2])


def test_decode_steps_are_padded_and_no_choice_of_layers_captures_again(tiny_llama, tiny_reference, monkeypatch):
    rig = Rig(monkeypatch)
    with serve_in_thread(model=str(tiny_llama), max_num_seqs=4, **GPU_SHAPED) as client:
        monkeypatch.delattr(Graphs, "_record")
        requests = [{"prompt": [layer, 9], "capture": Capture([layer])} for layer in range(3)]
        for layer, result in enumerate(client.map(requests, max_tokens=200, ignore_eos=True)):
            assert_rows_match(result.hidden[layer], tiny_reference.states([layer, 9, *result.token_ids[:-1]])[layer])
    sizes = {len(batch.positions) for batch, _ in rig.replayed}
    assert 4 in sizes and 3 not in sizes


@pytest.mark.parametrize("phase", ["launch", "sample", "collect"])
@pytest.mark.parametrize("overlap", [False, True])
def test_running_out_of_memory_fails_that_steps_requests_only(tiny_llama, tiny_reference, monkeypatch, phase, overlap):
    prompt, original, calls = list(range(40)), getattr(ModelRunner, phase), []
    with serve_in_thread(model=str(tiny_llama), device="cpu", overlap=overlap, max_num_seqs=1) as client:

        def fail_the_third(*args):
            calls.append(1)
            return out_of_memory() if len(calls) == 3 else original(*args)

        monkeypatch.setattr(ModelRunner, phase, fail_the_third)
        results = list(client.map([prompt] * 2, return_exceptions=True, max_tokens=6, ignore_eos=True))
        (failed,) = [each for each in results if isinstance(each, ServerError)]
        assert "out of memory" in str(failed)
        results.remove(failed)
        assert results[0].token_ids == tiny_reference.greedy(prompt, 6)
        wait_until_idle(client)


@pytest.mark.parametrize(
    ("owner", "name", "flag"),
    [
        (TunedDecoder, "__init__", "--dtype"),
        (native, "warm_up", "--max-num-batched-tokens"),
        (Replays, "__init__", "--gpu-memory-utilization"),
    ],
)
def test_running_out_of_memory_at_start_names_a_flag(tiny_llama, monkeypatch, owner, name, flag):
    monkeypatch.setattr(owner, name, out_of_memory)
    with pytest.raises(LaunchError, match=f"out of GPU memory.*{flag}"):
        serve_in_thread(model=str(tiny_llama), **GPU_SHAPED).__enter__()


def test_a_kv_cache_larger_than_memory_is_refused(tiny_llama):
    with pytest.raises(LaunchError, match="lower --kv-cache-tokens"):
        serve_in_thread(model=str(tiny_llama), device="cpu", kv_cache_tokens=10**12).__enter__()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_sixteen_bit_models_rows_cross_the_wire_in_sixteen_bits(tiny_llama, tiny_reference, monkeypatch, dtype):
    monkeypatch.setattr(native, "kernels_for", ReferenceKernels)
    prompt = list(range(100))
    with serve_in_thread(model=str(tiny_llama), dtype=dtype, **GPU_SHAPED) as client:
        rows = client.generate(prompt, max_tokens=3, ignore_eos=True, capture=Capture([0, 1])).hidden[0]
        assert 102 * 2 * 64 * 2 < client.stats().streamed_bytes < 102 * 2 * 64 * 2.5
        pooled = client.generate(prompt, max_tokens=1, capture=Capture([0], pool="mean")).hidden[0]
    expected = torch.from_numpy(tiny_reference.states(prompt)[0]).to(getattr(torch, dtype)).float().numpy()
    assert rows.dtype == np.float32 and (rows[:100] == expected).all()
    assert_rows_match(pooled, expected.mean(axis=0, keepdims=True))


class ShapesOnly(ReferenceKernels):
    steer = staticmethod(plain.steer)

    def record(self, run):
        return run

    def allocate_cache(self, num_blocks, spec):
        return KVCache(torch.empty(0), torch.empty(0))

    def attention(self, qkv, cache, batch, spec, rotary):
        return qkv[:, : spec.num_heads * spec.head_dim]


def test_launch_and_sample_never_read_a_value_from_the_device(tiny_llama, monkeypatch):
    """A tensor on the meta device has no values, so any read by the host raises."""
    from omni.checkpoint import Checkpoint
    from omni.models import load_model

    meta = torch.device("meta")
    monkeypatch.setattr(TorchDevice, "upload", lambda _, values: torch.from_numpy(values).to(meta))
    options = {"dummy": False, "trust_remote_code": False, "max_model_len": 64}
    model = load_model(Checkpoint.open(str(tiny_llama)), ShapesOnly(meta, torch.bfloat16), **options)
    config = SchedulerConfig(
        max_num_seqs=4, max_num_batched_tokens=32, num_blocks=16, block_size=16, num_state_blocks=4
    )
    runner, outbox = ModelRunner(model, config), Outbox(1 << 20, 1 << 30)
    runner.allocate_cache(config)
    sites = ModelSites(backend="native", dtype="bfloat16", num_layers=4, hidden_size=64, vocab_size=256)
    layers = [sites.site(layer) for layer in (*range(5), "final")]
    runner.forward.graphs = Graphs(model, runner.device, [1, 2, 4], layers, 64, Padding(0, 16))
    scheduler = Scheduler(config, outbox.credit)
    everything = {"temperature": 1, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 2, "logprobs": 2}
    edit = compile_steer(sites, Steer(1, np.ones(64), mode="ablate"), range(9), 3)
    for sampling, capture in [
        (Sampling(), Capture([1], lens=2)),
        (Sampling(**everything, prompt_logprobs=1, logprob_token_ids=[4]), Capture([1], project=np.ones((64, 2)))),
        (Sampling(logit_bias={3: 1}), Capture([1], pool="mean")),
    ]:
        readout = compile_capture(sites, capture)
        reader = Reader(Channel(outbox, outbox.new_share()), readout.format, range(9))
        scheduler.add(request := RequestState("", [1, 2, 3], 9, [reader], scores_prompt=bool(sampling.prompt_logprobs)))
        readouts = {readout.format.key: readout}
        runner.computations.add(request.slot, Computation("", [1, 2, 3], sampling, edits=[edit], readouts=readouts))
    for _ in "prefill", "decode":
        runner.sample(launched := runner.launch(scheduler.next_step().plan))
    with pytest.raises(TypeError, match="meta"):
        runner.collect(launched)


def test_a_failed_launch_under_overlap_does_not_spread_to_the_queue(tiny_llama, monkeypatch):
    launch, calls = ModelRunner.launch, []
    with serve_in_thread(model=str(tiny_llama), max_num_batched_tokens=8, **GPU_SHAPED) as client:

        def fail_the_fifth(runner, plan):
            calls.append(len(plan.spans.slots))
            return out_of_memory() if len(calls) == 5 else launch(runner, plan)

        monkeypatch.setattr(ModelRunner, "launch", fail_the_fifth)
        results = list(client.map([[1, 2, 3]] * 50, return_exceptions=True, max_tokens=4, ignore_eos=True))
    assert sum(isinstance(each, ServerError) for each in results) == calls[4]


@pytest.mark.parametrize(
    ("capture", "num_values"),
    [
        (Capture([1, 2], pool="mean"), 2 * 64),
        (Capture([1], project=np.ones((64, 2))), 100 * 2),
        (Capture([1], [7]), 64),
    ],
    ids=["pooled", "projected", "one position"],
)
def test_only_what_a_reader_is_owed_leaves_the_device_cold_or_cached(tiny_llama, monkeypatch, capture, num_values):
    sizes, download = [], TorchDevice.download
    with serve_in_thread(model=str(tiny_llama), device="cpu") as client:
        monkeypatch.setattr(
            TorchDevice, "download", lambda *args: sizes.extend(map(torch.numel, args[1])) or download(*args)
        )
        cold = client.generate(list(range(100)), max_tokens=0, capture=capture)
        assert sum(sizes) == num_values
        cached = client.generate(list(range(100)), max_tokens=0, capture=capture)
        assert client.stats().cached_tokens == 96
    assert sum(sizes) <= 3 * num_values  # a pooled capture brings a sum from the cache, and one from the rest
    assert_rows_match(cached.hidden[1], cold.hidden[1])


@pytest.mark.parametrize("mode", ["ablate", "add"])
def test_steerings_memory_follows_its_vectors_not_its_rows(tiny_llama, monkeypatch, mode):
    vectors, sizes, upload = np.random.default_rng(0).normal(size=(64, 64)), [], Device.upload
    with serve_in_thread(model=str(tiny_llama), device="cpu") as client:
        monkeypatch.setattr(Device, "upload", lambda *args: sizes.append(args[1].size) or upload(*args))
        client.generate([1] * 200, max_tokens=1, steer=[Steer(1, vector, mode=mode) for vector in vectors])
    assert vectors.size < sum(sizes) < 200 * vectors.size / 4


@pytest.mark.parametrize(
    "options",
    [
        {"capture": Capture("all", lens=5)},
        {"prompt_logprobs": 20},
        {"steer": [Steer(1, np.ones(64), mode="ablate")] * 64},
        {"capture": Capture("all", project=np.ones((64, 2048)))},
    ],
    ids=["lens", "prompt_logprobs", "steer", "project"],
)
def test_costly_options_are_charged_to_the_steps_budget(tiny_llama, monkeypatch, options):
    steps, launch = [], ModelRunner.launch
    with serve_in_thread(model=str(tiny_llama), device="cpu", max_num_batched_tokens=64) as client:
        monkeypatch.setattr(ModelRunner, "launch", lambda *args: steps.append(args[1].num_rows) or launch(*args))
        client.generate([1] * 128, max_tokens=1, capture=Capture("all", "last_prompt", lens=5))
        client.generate([2] * 128, max_tokens=1, **options)
    assert steps[:2] == [64, 64] and max(steps[2:]) < 32 and sum(steps[2:]) == 128


def test_a_steers_vectors_are_hashed_before_they_reach_the_step_loop(tiny_llama, monkeypatch):
    threads, digest_of = [], operations.digest_of
    monkeypatch.setattr(operations, "digest_of", lambda array: threads.append(current_thread()) or digest_of(array))
    with serve_in_thread(model=str(tiny_llama), device="cpu") as client:
        client.generate([1, 2], steer=Steer(1, np.ones((2, 64)), positions=[0, 1]), max_tokens=1)
    assert threads and all(each.name.startswith("omni-intake") for each in threads)


def test_an_unloaded_autoencoder_stays_on_the_device_for_the_requests_that_use_it(tiny_llama, monkeypatch):
    uploaded, upload = [], TorchDevice.upload
    monkeypatch.setattr(TorchDevice, "upload", lambda *args: uploaded.append(args[1].shape) or upload(*args))
    with serve_in_thread(model=str(tiny_llama), device="cpu", allow_load=True, allow_watch=True) as client:
        client.load("sae", Features(np.ones((64, 37))))
        with client.watch(Capture([1], features="sae"), lossless=True) as watch:
            client.unload("sae")
            client.generate([1, 2], max_tokens=1)
            assert next(watch).hidden[1].shape == (2, 64)
    assert (64, 37) not in uploaded
