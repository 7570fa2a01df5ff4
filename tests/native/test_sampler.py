import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import generation

from omni.kernels.plain import mask_logits
from omni.options.sampling import SAMPLING_DTYPE, Sampling
from omni.program.computation import Computation
from omni.runner.cutoffs import cutoffs_on_device, cutoffs_on_host
from omni.runner.sampler import SampledRows, Sampler, needs_only_argmax
from omni.runner.torch_device import TorchDevice

LOGITS = torch.randn(23, generator=torch.Generator().manual_seed(0)) * 1.5
CPU = TorchDevice(torch.device("cpu"))


def request_with(prompt=(0,), generated=(), **options):
    request = Computation("", list(prompt), Sampling(**options))
    request.token_ids += generated
    return request


def rows_of(*requests):
    lengths, serials = np.array([[len(each.token_ids), id(each)] for each in requests]).T
    options = np.array([each.sampling_record for each in requests], SAMPLING_DTYPE)
    return SampledRows(np.fromiter(requests, object), options, lengths, serials, np.arange(len(requests)), 0 * lengths)


def sample(requests, logits=LOGITS):
    sampler = Sampler(len(requests), len(logits), CPU)
    return sampler.sample(logits.repeat(len(requests), 1), rows_of(*requests), {}).numpy()


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 4}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 6, "top_p": 0.8, "min_p": 0.05}, {"top_p": 0.0}],
)
@pytest.mark.parametrize("varied", ["seed", "length"])
def test_draws_follow_transformers_distribution(options, varied):
    warpers = {"top_k": generation.TopKLogitsWarper, "top_p": generation.TopPLogitsWarper}
    scores = LOGITS[None] / 1.3
    for name, value in options.items():
        scores = warpers.get(name, generation.MinPLogitsWarper)(value)(None, scores)
    expected, count = scores.softmax(1)[0].numpy(), 3000
    requests = [
        request_with(seed=n, temperature=1.3, **options)
        if varied == "seed"
        else request_with([0] * (n + 1), seed=1, temperature=1.3, **options)
        for n in range(count)
    ]
    neighbours = [request_with(), request_with(temperature=1, top_k=2)]
    observed = np.bincount(sample(neighbours + requests)[2:], minlength=len(LOGITS)) / count
    assert (abs(observed - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / count)).all()


def test_penalties_and_biases_apply_to_their_own_rows():
    logits = torch.tensor([3.0, 2.0, 1.5, -1.0])
    cases = [
        (request_with([0]), 0),
        (request_with([0], repetition_penalty=2), 1),
        (request_with([0], presence_penalty=2), 0),  # the prompt doesn't count
        (request_with([3], [0, 1], presence_penalty=1.6), 2),
        (request_with([3], [0, 0, 0], presence_penalty=0.5), 0),
        (request_with([3], [0, 0, 0], frequency_penalty=0.5), 1),
        (request_with([3], logit_bias={3: 4.5}), 3),
        (request_with([3], logit_bias={3: 4.5}, repetition_penalty=2), 0),
        (request_with([3], logit_bias={0: -np.inf}, temperature=1, top_k=1), 1),
    ]
    assert sample([request for request, _ in cases], logits).tolist() == [token_id for _, token_id in cases]


def test_rounding_in_the_logits_does_not_change_a_seeded_draw():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(50_000, generator=generator)
    requests = [request_with(seed=seed, temperature=1) for seed in range(200)]
    assert (
        sample(requests, logits) == sample(requests, logits + 1e-5 * torch.randn(50_000, generator=generator))
    ).all()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.1},
        {"logprobs": 0},
        {"logprob_token_ids": [1]},
        {"logit_bias": {1: 2.0}},
        {"repetition_penalty": 1.1},
        {"presence_penalty": 0.1},
        {"frequency_penalty": -0.1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_any_option_that_reads_other_logits_gets_them_exact(options):
    assert needs_only_argmax(rows_of(request_with()).options)
    assert not needs_only_argmax(rows_of(request_with(), request_with(**options)).options)


def test_a_guide_gets_exact_logits():
    assert not needs_only_argmax(rows_of(Computation("", [0], Sampling(), constraint=object())).options)


@pytest.mark.parametrize("options", [{"repetition_penalty": 5}, {"presence_penalty": 0.4, "frequency_penalty": 0.3}])
def test_penalties_follow_a_reply_without_reading_its_context_again(options):
    class Unreadable(list):
        __iter__ = __getitem__ = None

    sampler, request = Sampler(1, len(LOGITS), CPU), request_with([4, 5], logit_bias={7: 1.0}, **options)
    history = list(request.token_ids)
    for _ in range(40):
        (expected,) = sample([request_with(history[:2], history[2:], logit_bias={7: 1.0}, **options)])
        assert sampler.sample(LOGITS.repeat(1, 1), rows_of(request), {}).item() == expected
        history.append(expected)
        request.token_ids = Unreadable(history)
    assert len(set(history)) > 4
    newcomer = request_with([0] * len(history), **options)  # in the same row, and as long
    assert sampler.sample(LOGITS.repeat(1, 1), rows_of(newcomer), {}).item() == sample([newcomer])


@pytest.mark.parametrize("spread", [0.1, 3, 30])
def test_cutoffs_equal_those_of_a_full_sort(spread):
    weights = (torch.randn(8, 5000, generator=torch.Generator().manual_seed(1)) * spread).softmax(dim=1)
    top_k, top_p = (
        np.array([1, 7, 5000, 5000, 300, 5000, 4999, 40]),
        np.array([1, 1, 0.9, 0.3, 0.5, 0, 0.7, 0.95], np.float32),
    )
    expected = []
    for row, count, share in zip(weights.double().numpy(), top_k, top_p, strict=True):
        ranked = np.sort(row)[::-1][:count]
        expected.append(ranked[-1 if share == 1 else ranked.cumsum().searchsorted(share * ranked.sum())])
    assert cutoffs_on_host(weights.numpy(), top_k, top_p).tolist() == expected
    assert cutoffs_on_device(weights, torch.from_numpy(top_k), torch.from_numpy(top_p)).tolist() == expected


class AllowsAll:
    def fill(self, bitmask, row, guesses):
        bitmask[row] = -1


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"temperature": 1} | each for each in ({}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.1}, {"seed": 1})),
        *({f"{kind}_penalty": 1.5} for kind in ("repetition", "presence", "frequency")),
        {"logit_bias": {1: 2.0}},
        {"constraint": AllowsAll()},
    ],
    ids=lambda options: "+".join(options) or "greedy",
)
def test_no_option_reads_from_the_device_or_sorts(options):
    """A tensor on the meta device has no values, so any read by the host raises."""

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    options, names = dict(options), set()
    constraint, sampler = (
        options.pop("constraint", None),
        Sampler(2, 99, TorchDevice(torch.device("meta")), mask_logits),
    )
    rows = rows_of(request_with(), Computation("", [0], Sampling(**options), constraint=constraint))
    with Names():
        token_ids = sampler.sample(torch.empty(2, 99, device="meta"), rows, {})
    assert token_ids.is_meta and token_ids.shape == (2,)
    assert "argmax" in names and names.isdisjoint({"sort", "argsort", "topk"})
