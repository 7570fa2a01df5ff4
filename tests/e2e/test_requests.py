import math

import numpy as np
import pytest

from omni import Capture, PromptTooLongError, RequestError, Steer
from tests.servers import serve_in_thread, wait_until_idle

END_TOKEN = 258


@pytest.fixture
def spelling(tiny_reference):
    """Options that make the byte-level model answer a one-token prompt with the given text or bytes."""
    head = tiny_reference.model.lm_head.weight.detach().numpy()

    def options(text):
        data = list(text if isinstance(text, bytes) else text.encode())
        steer = Steer("final", head[data], positions=range(len(data)), mode="replace")
        return {"steer": [steer], "max_tokens": len(data)}

    return options


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (None, {}, "prompt is empty"),
        ([5, -1], {}, "token id -1"),
        ([259], {}, "token id 259 .* 0 to 258"),
        ([1.5], {}, "prompt"),
        ([2**70], {}, "can't be sent"),
        ([1, {"role": "user"}], {}, "mixes"),
        ([{"content": "hi"}], {}, "role"),
        ([{"role": "user", "content": 5}], {}, "content"),
        ([{"role": "user", "content": "hi"}], {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ("hi", {"add_generation_prompt": True}, "not a chat"),
        ("hi", {"capture": Capture([5])}, 'layer 5 is out of range: this model has layers 0 to 4, and "final"'),
        ("hi", {"capture": Capture(["last"])}, "layer 'last'"),
        ("hi", {"capture": Capture([])}, "no layers"),
        ("hi", {"capture": Capture([1], positions="some")}, "positions 'some'"),
        ("hi", {"capture": Capture([1], pool="max")}, "pool 'max'"),
        ("hi", {"capture": Capture([1], dtype="int8")}, "dtype 'int8'"),
        ("hi", {"capture": Capture([1], project=np.ones((3, 2)))}, r"\[3, 2\]: it must be \[64, k\]"),
        ("hi", {"capture": [1]}, "must be a Capture"),
        ("hi", {"steer": [Steer(1, np.ones(3))]}, r"shape \[3\]"),
        ("hi", {"steer": [Steer(1, np.full(64, math.nan))]}, "NaN"),
        ("hi", {"steer": [Steer(1, np.zeros(64), mode="ablate")]}, "zero"),
        ("hi", {"steer": [Steer(1, np.ones(64), mode="mix")]}, "mode 'mix'"),
        ("hi", {"temperature": math.nan}, "temperature is nan"),
        ("hi", {"temperature": "hot"}, "temperature"),
        ("hi", {"top_p": 1.5}, "top_p is 1.5"),
        ("hi", {"max_tokens": -1}, "max_tokens is -1"),
        ("hi", {"logit_bias": {999: 1}}, "token id 999 in logit_bias"),
        ("hi", {"logit_bias": {1: math.nan}}, "logit_bias"),
        ("hi", {"stop": [""]}, "empty string"),
        ("hi", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ("hi", {"temprature": 1}, "unknown field `temprature`"),
        ("hi", {"speaker": "ethan"}, "speaker applies to pipelines"),
        ("hi", {"metadata": {"a": object()}}, "can't be sent"),
        ("\ud800", {}, "can't be sent"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_harms_no_other(tiny, prompt, options, words):
    with tiny.stream("a bystander", max_tokens=5, ignore_eos=True) as bystander:
        with pytest.raises(RequestError, match=words):
            tiny.generate(prompt, **options)
        assert sum(len(chunk.token_ids) for chunk in bystander) == 5


def test_a_request_past_a_limit_is_refused_with_both_numbers():
    with serve_in_thread(backend="fake", max_model_len=100, kv_cache_tokens=64, max_prompt_chars=200) as client:
        with pytest.raises(PromptTooLongError, match=r"make 101, but .* maximum context length is 100"):
            client.generate("a" * 50, max_tokens=51)
        with pytest.raises(PromptTooLongError, match=r"make 65, but the KV cache .* 64"):
            client.generate("a" * 50, max_tokens=15)
        with pytest.raises(PromptTooLongError, match=r"201 characters.* 200"):
            client.generate("a" * 201)
        assert len(client.generate("a" * 50, max_tokens=14, capture=Capture([0], include_last=True)).positions) == 64
        assert len(client.generate("a" * 50, fit_max_tokens=True).token_ids) == 14
        assert client.generate("abcdef", max_tokens=1, truncate_prompt_tokens=2).prompt_token_ids == [101, 102]
        assert len(client.generate("a" * 99, max_tokens=4, truncate_prompt_tokens=-1).prompt_token_ids) == 60


def test_a_seed_gives_the_same_tokens_alone_and_in_a_full_batch(tiny):
    options = {"max_tokens": 40, "temperature": 1, "ignore_eos": True}
    alone = tiny.generate("seeded", seed=7, **options).token_ids
    crowd = [{"prompt": "seeded", "seed": seed, "top_p": 0.5 if seed % 2 == 0 else 1.0} for seed in range(30)]
    results = [result.token_ids for result in tiny.map(crowd, **options)]
    assert results[7] == alone
    assert len(set(map(tuple, results))) == 30
    assert tiny.generate("seeded", **options).token_ids != tiny.generate("seeded", **options).token_ids


def test_no_part_of_a_stop_string_is_streamed(tiny, spelling):
    chunks = list(tiny.stream("z", stop="END", **spelling("aEND!")))
    assert [bytes(chunk.token_ids) for chunk in chunks] == [b"a", b"E", b"N", b"D"]
    assert [chunk.text for chunk in chunks] == ["a", "", "", ""]
    assert chunks[-1].finish_reason == "stop"


@pytest.mark.parametrize(("data", "text"), [("a🙂b", "a🙂b"), ("\ufffda", "\ufffda"), ("a🙂".encode()[:-1], "a\ufffd")])
def test_each_character_comes_once(tiny, spelling, data, text):
    assert tiny.generate("z", **spelling(data)).text == text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"logit_bias": {END_TOKEN: 100}}, ([END_TOKEN], "", "stop")),
        ({"logit_bias": {END_TOKEN: 100}, "ignore_eos": True}, ([END_TOKEN] * 3, "", "length")),
        ({"logit_bias": {65: 100}, "stop_token_ids": [65]}, ([65], "", "stop")),
        ({"logit_bias": {65: 100}, "stop": ["AAB"]}, ([65] * 3, "AAA", "length")),
    ],
)
def test_how_a_request_ends(tiny, options, expected):
    result = tiny.generate("hi", max_tokens=3, capture=Capture([1]), **options)
    assert (result.token_ids, result.text, result.finish_reason) == expected
    assert len(result.positions) == 2 + len(result.token_ids) - 1


def assert_logprobs(entries, token_ids, distributions, top, listed=()):
    for entry, token_id, distribution in zip(entries, token_ids, distributions, strict=True):
        assert entry.keys() == {token_id, *np.argsort(-distribution)[:top].tolist(), *listed}
        np.testing.assert_allclose(list(entry.values()), distribution[list(entry)], atol=1e-3)


def test_logprobs_are_the_models_own_whatever_the_sampling_and_the_neighbours(tiny, tiny_reference):
    prompt = list(b"log-probabilities")
    variants = [
        {"logprob_token_ids": [3, 200]},
        {"logprobs": 5},
        {"logprobs": 50, "top_k": 1, "temperature": 2, "logit_bias": {9: 50}, "repetition_penalty": 2},
        {"logprobs": 0},
    ]
    results = list(tiny.map([{"prompt": prompt} | each for each in [*variants, {}]], max_tokens=4, ignore_eos=True))
    assert results.pop().logprobs == []
    for variant, result in zip(variants, results, strict=True):
        expected = tiny_reference.logprobs(prompt + result.token_ids)[len(prompt) - 1 : -1]
        top, listed = variant.get("logprobs", 0), variant.get("logprob_token_ids", ())
        assert_logprobs(result.logprobs, result.token_ids, expected, top, listed)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_are_the_same_with_a_warm_cache(tiny, tiny_reference, max_tokens):
    prompt = list(range(max_tokens, 70))
    for _ in range(2):
        first, *entries = tiny.generate(prompt, max_tokens=max_tokens, prompt_logprobs=2).prompt_logprobs
        assert first is None
        assert_logprobs(entries, prompt[1:], tiny_reference.logprobs(prompt)[:-1], top=2)


def test_a_chat_goes_through_the_models_template(smollm):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm.info().model)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answered = [*question, {"role": "assistant", "content": "Paris."}]
    for messages, adds in ((question, True), (answered, False)):
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=adds)["input_ids"]
        assert smollm.tokenize(messages) == expected
    in_parts = [{"role": "user", "content": [{"type": "text", "text": question[0]["content"]}]}]
    result = smollm.generate(in_parts)
    assert result.prompt_token_ids == smollm.tokenize(question)
    assert "Paris" in result.text and result.finish_reason == "stop"
    assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
    text = "naïve 🙂 日本"
    assert (
        smollm.detokenize(smollm.tokenize(text)) == b"".join(smollm.token_bytes(smollm.tokenize(text))).decode() == text
    )


def test_an_abort_ends_the_stream_with_the_rows_so_far(tiny):
    positions = []
    with tiny.stream("abort me", max_tokens=2000, ignore_eos=True, capture=Capture([1])) as stream:
        for chunk in stream:
            positions += chunk.positions.tolist()
            stream.abort()
    assert chunk.finish_reason == "abort"
    assert positions == list(range(len(positions))) and len(positions) < 2000
    wait_until_idle(tiny)


def test_a_long_prompt_holds_up_a_cpu_for_256_rows_at_a_time(tiny_llama):
    """That is how long each other stream waits for its next token."""
    with serve_in_thread(model=str(tiny_llama), device="cpu") as client:
        chunks = client.stream([7] * 600, max_tokens=1, capture=Capture([1]))
        assert [len(chunk.positions) for chunk in chunks] == [256, 256, 88]


def test_a_seed_draws_the_same_tokens_in_a_batch_that_is_sampled_in_parts(tiny, monkeypatch, tiny_llama):
    requests = [{"prompt": [7], "seed": seed, "temperature": seed % 5} for seed in range(12)]
    expected = [each.token_ids for each in tiny.map(requests, max_tokens=6)]
    monkeypatch.setattr("omni.program.device.Device.rows_at_once", lambda *_: 4)
    with serve_in_thread(model=str(tiny_llama), device="cpu") as client:
        assert [each.token_ids for each in client.map(requests, max_tokens=6)] == expected
