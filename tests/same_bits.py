"""Runs seeded requests in every way that a server can, and compares their tokens, logprobs and rows to the bit."""

import random
from contextlib import contextmanager

import torch

from omni import Capture
from tests.servers import map_until_preempted, serve_in_thread

ASKED = {
    **{"max_tokens": 24, "ignore_eos": True, "temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1},
    **{"logprobs": 3, "capture": Capture([1, "final"]), "allowed_token_ids": [97, 98, 99]},  # guesses are often right
}
_RANDOM = random.Random(0)
_SHARED = _RANDOM.choices(b"abc", k=37)
REQUESTS = [
    {"prompt": _SHARED[:shared] + _RANDOM.choices(b"abc", k=own), "seed": seed, "logprobs_mode": mode}
    for seed, (shared, own, mode) in enumerate(
        [(0, 1, "raw"), (37, 3, "processed"), (37, 50, "raw"), (20, 9, "processed"), (0, 70, "raw"), (0, 17, "raw")]
    )
]
REQUESTS[3] |= {"logprobs": 40, "top_k": 2}
REQUESTS[5] |= {"prompt_logprobs": 2, "allowed_token_ids": None}
# Alone, it is the only kind for which the LM head needs no more than the largest logit.
REQUESTS.append(
    dict.fromkeys(("temperature", "repetition_penalty", "logprobs", "allowed_token_ids"))
    | {"prompt": _SHARED, "seed": 6}
)


@contextmanager
def serving(num_threads, **settings):
    before = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        with serve_in_thread(device="cpu", **settings) as client:
            yield client
    finally:
        torch.set_num_threads(before)


def runs_of(folder, settings, asked):
    """Each way's results. Each checks that it did happen."""
    with serving(1, model=str(folder), **settings) as client:
        yield "alone", [client.generate(**asked | each, cache_salt=str(each["seed"])) for each in REQUESTS]
        assert not client.stats().cached_tokens
        yield "batched", list(client.map(REQUESTS, **asked))
        before = client.stats().cached_tokens
        yield "cached", list(client.map(REQUESTS, **asked))
        assert client.stats().cached_tokens > before
        takes_drafts = not client.stats().snapshot_bytes
    with serving(2, model=str(folder), max_num_batched_tokens=23, kv_cache_tokens=160, **settings) as client:
        yield "chunked, on two threads", [client.generate(**asked | each, cache_salt="alone") for each in REQUESTS]
        yield "preempted, on two threads", map_until_preempted(client, REQUESTS, **asked)
        assert client.stats().preemptions
    if takes_drafts:
        with serving(2, model=str(folder), draft="ngram", **settings) as client:
            yield "with a draft, on two threads", list(client.map(REQUESTS, **asked))
            assert client.stats().accepted_tokens


def bits_of(result):
    return (
        result.token_ids,
        result.logprobs,
        result.prompt_logprobs,
        [rows.tobytes() for rows in result.hidden.values()],
    )


def ways_that_differ(folder, settings=None, options=None):
    """From running each request alone, on one thread."""
    (_, alone), *others = runs_of(folder, settings or {}, ASKED | (options or {}))
    return [way for way, results in others if list(map(bits_of, results)) != list(map(bits_of, alone))]
