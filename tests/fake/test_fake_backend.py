import math
import subprocess
import sys

import numpy as np
import pytest

from omni import Capture, RequestError, Steer
from tests.servers import map_until_preempted, serve_in_thread

PROMPTS = [f"{'the same opening, ' * 3}{number} é日😀" for number in range(8)]
EVERYTHING = {
    "max_tokens": 40,
    "temperature": 1,
    "seed": 3,
    "logprobs": 2,
    "prompt_logprobs": 0,
    "capture": Capture("all"),
}


@pytest.fixture(scope="module")
def fake():
    with serve_in_thread(backend="fake") as client:
        yield client


def test_neither_the_server_nor_the_gateway_imports_torch():
    code = """
import sys, omni.cli, omni.http.app, omni.testing
from omni.config import ServerConfig
from omni.server.model_server import ModelServer
with ModelServer(ServerConfig(backend="fake", zmq="private")):
    assert not {"torch", "transformers", "huggingface_hub"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_token_is_a_character(fake):
    result = fake.generate("é日😀", max_tokens=9)
    assert result.prompt_token_ids == [0xE9, 0x65E5, 0x1F600]
    assert result.token_ids == list(map(ord, result.text))
    assert len(result.text) == 9


def test_outputs_depend_on_prompt_and_seed_but_not_on_scheduling(fake):
    alone = [fake.generate(prompt, **EVERYTHING) for prompt in PROMPTS]
    assert len({result.text for result in alone}) == len(PROMPTS)
    assert fake.generate(PROMPTS[0], **EVERYTHING | {"seed": 4}).text != alone[0].text
    with serve_in_thread(backend="fake", kv_cache_tokens=256, max_num_batched_tokens=19, overlap=True) as cramped:
        for actual, expected in zip(map_until_preempted(cramped, PROMPTS, **EVERYTHING), alone, strict=True):
            assert (actual.text, actual.logprobs) == (expected.text, expected.logprobs)
            assert actual.prompt_logprobs == expected.prompt_logprobs
            np.testing.assert_equal(actual.hidden, expected.hidden)
        assert cramped.stats().preemptions > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_guessed_tokens_change_nothing_but_the_number_of_chunks(fake, overlap):
    stop = fake.generate(PROMPTS[0], **EVERYTHING).text[20:23]
    with serve_in_thread(backend="fake", kv_cache_tokens=256, draft_tokens=4, overlap=overlap) as guessing:
        for actual, expected in zip(
            *(each.map(PROMPTS, stop=stop, **EVERYTHING) for each in (guessing, fake)), strict=True
        ):
            assert (actual.text, actual.token_ids, actual.logprobs) == (
                expected.text,
                expected.token_ids,
                expected.logprobs,
            )
            np.testing.assert_equal(actual.hidden, expected.hidden)
        assert guessing.stats().preemptions > 0
        assert {len(chunk.token_ids) for chunk in guessing.stream("abc", max_tokens=200)} == {1, 2, 3, 4, 5}


def test_a_reply_read_back_as_a_prompt_has_the_same_logprobs_and_states(fake):
    written = fake.generate("abc", **EVERYTHING | {"logprobs": 0})
    read = fake.generate("abc" + written.text, **EVERYTHING | {"max_tokens": 0})
    assert read.prompt_logprobs[3:] == written.logprobs
    np.testing.assert_array_equal(read.hidden[2][:-1], written.hidden[2])


def test_its_logprobs_are_the_distribution_that_it_samples(fake):
    greedy = fake.generate("abc", max_tokens=1, logprobs=200)
    (entry,) = greedy.logprobs
    assert (len(entry), max(entry, key=entry.get)) == (200, greedy.token_ids[0])
    assert sum(map(math.exp, entry.values())) == pytest.approx(1)
    draws = fake.map([{"prompt": "abc", "seed": seed} for seed in range(400)], max_tokens=1, temperature=1)
    share = np.mean([result.text == greedy.text for result in draws])
    assert share == pytest.approx(math.exp(max(entry.values())), abs=0.06)  # three standard deviations


def test_it_refuses_what_needs_weights(fake):
    with pytest.raises(RequestError, match="steer needs a real model"):
        fake.generate("a", steer=[Steer(1, np.ones(32))])
