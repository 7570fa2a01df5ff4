"""Steering and early exit, against transformers with hooks."""

import contextlib

import numpy as np
import pytest
import torch

from omni import Capture, RequestError, Steer
from omni.kernels.cpu import CpuKernels
from omni.kernels.cpu.replay.recording import Recording
from omni.program.sites import layer_site
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match

PROMPT = list(b"steer this prompt, which spans three blocks")
A, B, C = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
STEERS = [
    [],
    [Steer(2, A, scale=2)],
    [Steer(2, A, scale=-1)],
    [Steer(0, A, positions="generated"), Steer(3, B, positions="prompt")],
    [Steer(1, np.stack([A, B, C]), positions=[45, -1, 20], mode="replace")],
    [Steer(2, A), Steer(2, B, mode="ablate")],
    [Steer(2, B, mode="ablate"), Steer(2, A)],
    [Steer(4, A, mode="replace"), Steer(4, B, mode="ablate", scale=0.5), Steer("final", C)],
    [],
]


@contextlib.contextmanager
def hooked(reference, steers):
    def edit(layer, rows):
        for steer in (each for each in steers if each.layer == layer):
            named = {"all": range(99), "prompt": range(len(PROMPT)), "generated": range(len(PROMPT), 99)}
            positions = named[steer.positions] if isinstance(steer.positions, str) else steer.positions
            for index, position in enumerate(positions):
                if position < rows.shape[1]:
                    row = rows[0, position if position >= 0 else position + len(PROMPT)]
                    vector = torch.from_numpy(steer.vector if steer.vector.ndim == 1 else steer.vector[index])
                    if steer.mode == "ablate":
                        row -= steer.scale * (row @ vector) / (vector @ vector) * vector
                    else:
                        row.copy_(steer.scale * vector + (row if steer.mode == "add" else 0))

    norm = next(module for name, module in reference.model.model.named_children() if name.endswith("norm"))
    with contextlib.ExitStack() as hooks:
        for layer, module in enumerate([*reference.blocks, norm]):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args, layer=layer: edit(layer, args[0])))
        hooks.enter_context(norm.register_forward_hook(lambda _, __, rows: edit("final", rows)))
        yield


def assert_steered_like_transformers(client, reference, steer_lists):
    requests = [{"prompt": PROMPT, "steer": steers} for steers in steer_lists]
    results = client.map(requests, max_tokens=8, ignore_eos=True, capture=Capture([0, 1, 2, 3, 4, "final"]))
    for steers, result in zip(steer_lists, results, strict=True):
        token_ids = PROMPT + result.token_ids[:-1]
        with hooked(reference, steers):
            assert result.token_ids == reference.logprobs(token_ids)[len(PROMPT) - 1 :].argmax(axis=1).tolist()
            expected = reference.states(token_ids)
        for layer, rows in result.hidden.items():
            assert_rows_match(rows, expected[layer])


def test_steered_and_plain_requests_share_a_batch_and_a_cache(tiny, tiny_reference):
    twice_ablated = [Steer(2, A, mode="ablate"), Steer(2, B, mode="ablate")]
    assert_steered_like_transformers(tiny, tiny_reference, [*STEERS, twice_ablated])
    before = tiny.stats().cached_tokens
    assert_steered_like_transformers(tiny, tiny_reference, STEERS)
    assert tiny.stats().cached_tokens - before == 32 * len(STEERS)


@pytest.mark.native("tests/sglang/test_graphs.py has SGLang's graphs")
def test_steering_runs_from_static_buffers(tiny_llama, tiny_reference, monkeypatch):
    steered, replay = set(), Recording.__call__
    monkeypatch.setattr(Recording, "__call__", lambda *args: steered.update(args[2]) or replay(*args))
    with serve_in_thread(model=str(tiny_llama), device="cpu", overlap=True, static_decode=True) as client:
        for steer_lists in (STEERS[:3], STEERS, STEERS[3:4], STEERS[4:5], [[]]):
            assert_steered_like_transformers(client, tiny_reference, steer_lists)
    assert steered >= set(map(layer_site, [0, 1, 2, 4, 5]))


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.native("SGLang runs every block")
def test_a_request_that_generates_nothing_exits_early_and_serves_no_deeper_one(
    tiny_llama, tiny_reference, monkeypatch, depth
):
    calls, attention = [], CpuKernels.attention
    monkeypatch.setattr(CpuKernels, "attention", staticmethod(lambda *args: calls.append(1) or attention(*args)))
    expected = tiny_reference.states(PROMPT)
    with serve_in_thread(model=str(tiny_llama), device="cpu", static_decode=False) as client:
        calls.clear()
        assert_rows_match(
            client.generate(PROMPT, max_tokens=0, capture=Capture([depth])).hidden[depth], expected[depth]
        )
        assert len(calls) == depth
        deeper = client.generate(PROMPT, max_tokens=0, capture=Capture([3], "last_prompt"))
        assert_rows_match(deeper.hidden[3], expected[3][-1:])
        assert client.generate(PROMPT, max_tokens=4, ignore_eos=True).token_ids == tiny_reference.greedy(PROMPT, 4)
        assert client.stats().cached_tokens == 0


@pytest.mark.parametrize(
    ("positions", "max_tokens"),
    [([500], 4), ([0, 5], 3), ([-4], 4), ("generated", 1), ("generated", 0), ("media", 4), ([], 4)],
)
def test_a_steer_that_can_never_apply_is_refused(tiny, positions, max_tokens):
    with pytest.raises(RequestError, match="never reached"):
        tiny.generate([1, 2, 3], max_tokens=max_tokens, steer=[Steer(1, A, positions=positions)])


def test_the_last_tokens_row_can_be_steered_if_it_is_computed(tiny):
    steer, capture = Steer(1, A, positions=[5], mode="replace"), Capture([1], [5], include_last=True)
    result = tiny.generate([1, 2, 3], max_tokens=3, ignore_eos=True, steer=[steer], capture=capture)
    assert (result.hidden[1] == A).all()


@pytest.mark.parametrize("positions", [[2, 9], [0, 3, -1]])
def test_a_patch_puts_each_row_back_at_its_own_position(tiny, tiny_reference, positions):
    source = tiny.generate(PROMPT, max_tokens=0, capture=Capture([2], positions))
    other = PROMPT[::-1]
    patched = tiny.generate(other, max_tokens=0, steer=[Steer.patch(source, 2)], capture=Capture([2]))
    expected = tiny_reference.states(other)[2]
    expected[positions] = tiny_reference.states(PROMPT)[2][positions]
    assert_rows_match(patched.hidden[2], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.native("it uses prompt_embeds")
def test_torch_tensors_work_wherever_arrays_do(tiny, dtype):
    def run(convert):
        rows = convert(np.sign([A, B, C]))
        steer = Steer(1, rows[0], scale=rows[1, 0], positions=convert([0, 2], integers=True))
        return tiny.generate(prompt_embeds=rows, max_tokens=0, steer=[steer], capture=Capture([2], project=rows.T))

    def tensor(values, integers=False):
        return torch.tensor(values) if integers else torch.tensor(values, dtype=dtype, requires_grad=True)

    assert (run(tensor).hidden[2] == run(lambda values, integers=False: np.array(values)).hidden[2]).all()
