"""Random programs, side by side on a crowded server, against the same functions run by numpy in hooks."""

import random

import numpy as np
import pytest
import torch

from omni import Capture, Program, Steer
from tests.model_types import load_reference, save_tiny_type
from tests.program.random_programs import RandomFunction, in_hooks
from tests.servers import serve_in_thread, wait_until_idle
from tests.together.reference import positions_of

CROWDED = {"device": "cpu", "max_num_batched_tokens": 32, "kv_cache_tokens": 144, "max_model_len": 96}
SERVERS = [
    ("llama", {"implementation": "tuned"}),
    ("llama", {"implementation": "tuned", "draft": "ngram"}),
    ("qwen3", {"implementation": "tuned", "overlap": True}),
    ("gpt2", {"implementation": "batched"}),
    ("gemma2", {"implementation": "batched", "draft": "ngram"}),
    ("llama", {"implementation": "plain"}),
]
INSIDE = ("attn_in", "q", "value", "z", "attn_out", "mlp_in", "mlp_act", "mlp_out")


def widths_of(info):
    """In the order that transformers' blocks have, which is not taken from the server."""
    widths = {}
    for block in range(info.num_layers):
        widths |= {block: info.hidden_size} | {f"{kind}.{block}": info.sites[f"{kind}.{block}"] for kind in INSIDE}
    return widths | dict.fromkeys((info.num_layers, "final"), info.hidden_size) | {"logits": info.vocab_size}


def random_requests(seed, info, count):
    """With their functions. Forms, arrays and prefixes repeat, so that requests share batches and caches."""
    rng, widths = random.Random(seed), widths_of(info)
    prefix, forms = [rng.randrange(3, 9) for _ in range(35)], [rng.randrange(10**6) for _ in range(count // 3)]
    for form in sorted(forms * 3):
        function = RandomFunction(form, rng.choice([0, 0, 1]), widths)
        prompt = prefix[: rng.choice([3, 3, 35, 35, 35])] + [rng.randrange(3, 9) for _ in range(rng.randrange(1, 9))]
        edited = Program(function).edited
        positions = rng.choice(["all", "all", "prompt", "generated", [1, len(prompt) - 1]]) if edited else "all"
        readable = [name for name in widths if name != "logits" or positions == "all" or name not in edited]
        layers = rng.sample(["before", "after", "scanned", *rng.sample(readable, 2), *edited[:-1]], rng.randint(1, 4))
        layers += [] if edited or {"before", "after", "scanned"} & set(layers) else ["after"]
        wanted = rng.choice(["all", "all", "generated", "last_prompt", [2, len(prompt) + 1]])
        capture = Capture(list(dict.fromkeys(layers)), wanted, pool=rng.choice([None, None, None, "mean"]))
        request = {"prompt": prompt, "program": Program(function, positions), "capture": capture}
        if edited and edited[0] != "logits" and rng.random() < 0.4:
            request["steer"] = Steer(edited[0], np.full(widths[edited[0]], 0.05))
        yield (
            function,
            request
            | {
                "max_tokens": rng.choice([6, 44, 44]),
                "ignore_eos": True,
                "prompt_logprobs": rng.choice([None] * 5 + [0]),
            },
        )


def assert_program_like_hooks(model, function, request, result):
    program, capture, prompt = request["program"], request["capture"], request["prompt"]
    steers = {request["steer"].layer: request["steer"].vector} if "steer" in request else {}
    token_ids = prompt + result.token_ids
    sites = in_hooks(model, function, token_ids, len(prompt), program.edited, program.positions, steers)
    positions = positions_of(capture.positions, len(prompt), len(token_ids) - 1)
    assert result.positions.tolist() == (positions[-1:] if capture.pool else positions)
    for name in capture.layers:
        expected = sites[name][positions].mean(0, keepdims=True) if capture.pool else sites[name][positions]
        np.testing.assert_allclose(result.hidden[name], expected, atol=1e-3 * max(1, abs(expected).max()), err_msg=name)
    logprobs = torch.from_numpy(sites["logits"]).log_softmax(1).numpy()
    of_tokens = logprobs[np.arange(len(token_ids) - 1), token_ids[1:]]
    np.testing.assert_allclose(of_tokens[len(prompt) - 1 :], logprobs[len(prompt) - 1 : -1].max(1), atol=1e-3)
    scored = [entry[token_id] for entry, token_id in zip(result.prompt_logprobs[1:], prompt[1:], strict=False)]
    np.testing.assert_allclose(
        scored, of_tokens[: len(prompt) - 1 if request["prompt_logprobs"] == 0 else 0], atol=1e-3
    )


@pytest.mark.parametrize("seed", range(len(SERVERS)))
def test_random_programs_equal_the_same_functions_in_hooks(seed, tmp_path):
    name, settings = SERVERS[seed]
    folder = save_tiny_type(name, tmp_path)
    with serve_in_thread(model=str(folder), **CROWDED, **settings) as client:
        cases = list(random_requests(seed, client.info(), 24))
        results = list(client.map([request for _, request in cases]))
        # Whether the crowd finds a prefix depends on when each arrives, but a repeat is sure to.
        repeated = [case for case in cases if len(case[1]["prompt"]) > 35 and case[1]["prompt_logprobs"] is None][:3]
        for case in repeated:
            cases += [case, case]
            results += [client.generate(**case[1]) for _ in range(2)]
        wait_until_idle(client)
        stats = client.stats()
    assert stats.preemptions and stats.cached_tokens and bool(stats.accepted_tokens) == ("draft" in settings)
    model = load_reference(folder)
    for (function, request), result in zip(cases, results, strict=True):
        assert_program_like_hooks(model, function, request, result)


def test_a_programs_rows_have_the_same_bits_alone_and_in_any_batch(tiny_llama):
    with serve_in_thread(model=str(tiny_llama), **CROWDED) as client:
        requests = [request for _, request in random_requests(99, client.info(), 45) if not request["capture"].pool]
        together = list(client.map(requests))
        assert client.stats().preemptions and client.stats().cached_tokens
    with serve_in_thread(model=str(tiny_llama), device="cpu") as client:
        alone = [client.generate(**request, cache_salt=str(index)) for index, request in enumerate(requests)]
    for one, other in zip(alone, together, strict=True):
        assert (one.token_ids, one.prompt_logprobs) == (other.token_ids, other.prompt_logprobs)
        np.testing.assert_equal(one.hidden, other.hidden)
