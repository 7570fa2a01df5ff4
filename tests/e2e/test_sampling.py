"""Bans and processed logprobs, against transformers' own logits processors."""

import numpy as np
import pytest
import torch
import transformers

from omni import Capture, Guide, RequestError, ServerError
from omni.options.bans import Bans
from omni.options.sampling import Sampling
from tests.servers import serve_in_thread

END_TOKEN = 258
PROMPT = [5, 6, 7, 8, 5, 6, 7]
ENDS_AT_ONCE = {"logit_bias": {END_TOKEN: 50}}
ON_SGLANG_REFUSED = pytest.mark.native("SGLang refuses bad_words")


def processed(reference, result, *processors):
    """`[reply, vocab]`: the logprobs that these processors leave for each of the reply's tokens."""
    token_ids = torch.tensor([result.prompt_token_ids + result.token_ids])
    raw, process = torch.from_numpy(reference.logprobs(token_ids[0])), transformers.LogitsProcessorList(processors)
    lengths = range(len(result.prompt_token_ids), token_ids.shape[1])
    return torch.cat([process(token_ids[:, :at], raw[at - 1 : at]) for at in lengths]).log_softmax(-1).numpy()


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({"temperature": 0.7}, [transformers.TemperatureLogitsWarper(0.7)]),
        (
            {"temperature": 1.5, "top_k": 12, "top_p": 0.7},
            [
                transformers.TemperatureLogitsWarper(1.5),
                transformers.TopKLogitsWarper(12),
                transformers.TopPLogitsWarper(0.7),
            ],
        ),
        ({"temperature": 1, "min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2, "allowed_token_ids": [1, 2, 3, 4], "logit_bias": {2: 1.5}},
            [
                transformers.SequenceBiasLogitsProcessor([[[2], 1.5]]),
                transformers.SuppressTokensLogitsProcessor([0, *range(5, END_TOKEN + 1)]),
                transformers.TemperatureLogitsWarper(2.0),
            ],
        ),
        ({"top_k": 2, "logit_bias": {2: 1.5}}, [transformers.SequenceBiasLogitsProcessor([[[2], 1.5]])]),  # greedy
    ],
)
def test_processed_logprobs_are_of_the_distribution_that_was_sampled(tiny, tiny_reference, options, processors):
    common = {"max_tokens": 12, "ignore_eos": True, "logprobs": 20, "logprob_token_ids": [9]}
    requests = [{"prompt": PROMPT, "logprobs_mode": mode} for mode in ("processed", "raw")] + [{"prompt": [1]}]
    result, raw, _ = tiny.map([*requests[:2], requests[2] | {"temperature": 0}], **common, **options)
    expected = processed(tiny_reference, result, *processors)
    for token_id, entry, row in zip(result.token_ids, result.logprobs, expected, strict=True):
        top = {each for each in np.argsort(-row)[:20].tolist() if row[each] > -np.inf}
        assert row[token_id] > -np.inf and entry.keys() == {token_id, 9, *top}
        np.testing.assert_allclose(list(entry.values()), row[list(entry)], atol=1e-4)
    for entry, row in zip(raw.logprobs, processed(tiny_reference, raw), strict=True):
        np.testing.assert_allclose(list(entry.values()), row[list(entry)], atol=1e-4)


def test_a_guides_mask_is_in_the_processed_logprobs(tiny):
    options = {"guide": Guide(choice=["a", "b"]), "logprobs": 5, "logprobs_mode": "processed", "temperature": 1}
    first, last = tiny.generate(PROMPT, **options).logprobs
    assert first.keys() == set(b"ab") and np.exp(list(first.values())).sum() == pytest.approx(1)
    assert last == {END_TOKEN: 0}


@pytest.mark.native("the default is the same code on both")
def test_the_servers_mode_is_the_default_and_never_changes_a_prompts_logprobs(tiny, tiny_llama):
    options = {"max_tokens": 3, "temperature": 0.5, "seed": 1, "logprobs": 0, "prompt_logprobs": 0}
    with serve_in_thread(model=str(tiny_llama), device="cpu", logprobs_mode="processed") as client:
        default, raw = (client.generate(PROMPT, logprobs_mode=mode, **options) for mode in (None, "raw"))
    assert default.logprobs == tiny.generate(PROMPT, logprobs_mode="processed", **options).logprobs != raw.logprobs
    assert default.token_ids == raw.token_ids and default.prompt_logprobs == raw.prompt_logprobs


def test_no_stop_token_comes_before_min_tokens(tiny, tiny_reference):
    assert tiny.generate(PROMPT, **ENDS_AT_ONCE).token_ids == [END_TOKEN]
    result = tiny.generate(PROMPT, min_tokens=5, stop_token_ids=[9], logit_bias={END_TOKEN: 50, 9: 60})
    assert result.token_ids == [*tiny_reference.greedy(PROMPT, 5), 9] and result.finish_reason == "stop"


def test_no_stop_string_counts_before_min_tokens(tiny):
    result = tiny.generate(PROMPT, min_tokens=3, allowed_token_ids=[ord("x")], stop="x")
    assert (result.text, result.finish_reason) == ("xxx", "stop")


def test_a_stop_string_counts_if_it_ends_after_min_tokens(tiny):
    result = tiny.generate(PROMPT, min_tokens=3, allowed_token_ids=[ord("x")], stop="xx")
    assert (result.text, len(result.token_ids)) == ("xx", 4)


def test_top_k_bounds_the_processed_logprobs_when_weights_round_to_zero(tiny):
    options = {"temperature": 1e-3, "top_k": 5, "logprobs": 50, "logprobs_mode": "processed", "max_tokens": 4}
    assert all(len(entry) <= 5 for entry in tiny.generate(PROMPT, **options).logprobs)


def test_ids_that_the_model_never_predicts_need_no_ban():
    bans = Bans.of(Sampling(bad_words=["a"], min_tokens=1), 1, {5, 40}, 32, lambda _: [3, 32])
    assert [each for each in range(32) if not bans.allow(each, [0])] == [5] and not bans.words


def test_a_request_that_is_left_no_token_fails_alone(tiny):
    neighbour = tiny.stream([1], max_tokens=40, ignore_eos=True)
    for options in (
        {},
        {"temperature": 1, "top_p": 0.5},
        {"temperature": 1, "logprobs": 1, "logprobs_mode": "processed"},
    ):
        with pytest.raises(ServerError, match="left no token to sample"):
            tiny.generate(PROMPT, allowed_token_ids=[END_TOKEN], min_tokens=1, **options)
    assert sum(len(chunk.token_ids) for chunk in neighbour) == 40


@ON_SGLANG_REFUSED
@pytest.mark.parametrize("settings", [{}, {"overlap": True}, {"draft": "ngram"}], ids=str)
def test_bad_words_are_banned_as_transformers_bans_them(tiny_llama, tiny_reference, settings):
    prompt, words, letters = list(b"abab ccabc bca-"), ["aa", "bab", "ccc", "cb", "d"], list(b"abcd ")
    banned = [list(f"{space}{word}".encode()) for word in words for space in ("", " ")]
    with serve_in_thread(model=str(tiny_llama), device="cpu", **settings) as client:
        free, result = client.map(
            [prompt, {"prompt": prompt, "bad_words": words}], allowed_token_ids=letters, max_tokens=60
        )
        assert client.stats().accepted_tokens > 0 or "draft" not in settings
        # No token could follow the stop, but none has to.
        cornered = {"allowed_token_ids": list(b"ab"), "bad_words": ["aa", "ba", "bb"], "logit_bias": {97: 30}}
        ended = client.generate(list(b"ababab"), stop="b", capture=Capture(1, include_last=True), **cornered)
        assert ended.token_ids == list(b"ab")
    others = transformers.SuppressTokensLogitsProcessor([each for each in range(END_TOKEN + 1) if each not in letters])
    expected = processed(tiny_reference, result, others, transformers.NoBadWordsLogitsProcessor(banned))
    assert result.token_ids == expected.argmax(axis=1).tolist()
    assert any(word in free.text for word in words) and not any(word in result.text for word in words)


@ON_SGLANG_REFUSED
def test_a_bad_word_is_banned_after_a_space_too(smollm):
    prompt = "The capital of France is"
    assert smollm.generate(prompt, max_tokens=1).text == " Paris"
    assert "Paris" not in smollm.generate(prompt, max_tokens=1, bad_words=["Paris"]).text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens is 5, and max_tokens allows only 4"),
        ({"min_tokens": -1}, "min_tokens is -1"),
        ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({"allowed_token_ids": [259]}, "259 in allowed_token_ids is out of range"),
        ({"bad_words": [" "]}, "empty or only spaces"),
        ({"bad_words": ["a"] * 1025}, "may hold 1024 words"),
        ({"logprobs_mode": "cooked"}, "logprobs_mode"),
    ],
)
def test_a_bad_option_is_refused_by_name(tiny, options, words):
    with pytest.raises(RequestError, match=words):
        tiny.generate(PROMPT, **options)
