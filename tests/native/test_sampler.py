import numpy as np
import pytest
import torch
from transformers import generation

from omni.backends.native.sampler import Sampler, needs_only_argmax
from omni.backends.native.transfers import Transfers
from scheduling.reader import Reader
from scheduling.request import Request
from scheduling.sampling import Sampling

LOGITS = torch.randn(23, generator=torch.Generator().manual_seed(0)) * 1.5


def request_with(prompt=(0,), generated=(), **options):
    request = Request("", prompt, Sampling(**options), [Reader()])
    request.token_ids += generated
    return request


def sample(requests, logits=LOGITS):
    return Sampler(Transfers(torch.device("cpu"))).sample(logits.repeat(len(requests), 1), requests, {}).numpy()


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
    assert needs_only_argmax(request_with())
    assert not needs_only_argmax(request_with(**options))


def test_a_guide_gets_exact_logits():
    assert not needs_only_argmax(Request("", [0], Sampling(), [Reader()], constraint=object()))
