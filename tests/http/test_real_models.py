"""The routes on real models, against transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tests.http.support import CHAT, array_in, array_object, gateway_for
from tests.servers import serve_in_thread
from tests.tiny_models import EOS_TOKEN_ID, assert_rows_match

COMPLETIONS = "/v1/completions"
PROMPT = "Longer than one step's budget of 32 tokens, so it comes in pieces: héllo"
PROMPT_IDS = list(PROMPT.encode())
GREEDY = {"temperature": 0, "ignore_eos": True}


def by_id(named):
    return {int(name.removeprefix("token_id:")): value for name, value in named.items()}


def assert_entry(actual, row, count, *also):
    expected = {int(token_id): row[token_id] for token_id in (*np.argsort(-row)[:count], *also)}
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_match_transformers_cold_and_warm(tiny_http, tiny_reference, stream):
    token_ids = PROMPT_IDS + tiny_reference.greedy(PROMPT_IDS, 4)
    rows = tiny_reference.logprobs(token_ids)
    request = {"model": "tiny", "prompt": PROMPT, "max_tokens": 4, "echo": True, "logprobs": 3, "stream": stream}
    for _ in ("cold", "warm"):
        reply = tiny_http.openai.completions.create(**request, extra_body=GREEDY | {"return_tokens_as_token_ids": True})
        choices = [part.choices[0] for part in (reply if stream else [reply])]
        tokens, values, tops, offsets = (
            [item for choice in choices for item in getattr(choice.logprobs, name)]
            for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        )
        assert "".join(choice.text for choice in choices) == bytes(token_ids).decode(errors="replace")
        assert tokens == [f"token_id:{token_id}" for token_id in token_ids]
        assert (values[0], tops[0], offsets[len(PROMPT_IDS)]) == (None, None, len(PROMPT))
        for value, top, token_id, row in zip(values[1:], tops[1:], token_ids[1:], rows[:-1], strict=True):
            assert value == pytest.approx(row[token_id], abs=1e-3)
            assert_entry(by_id(top), row, 3, token_id)


def test_a_chats_prompt_logprobs_and_logprobs_match_transformers(tiny_http, tiny_reference):
    extra = GREEDY | {"prompt_logprobs": 2, "return_token_ids": True}
    reply = tiny_http.openai.chat.completions.create(
        model="tiny", messages=CHAT, max_tokens=3, logprobs=True, top_logprobs=4, extra_body=extra
    )
    prompt_ids, (choice,) = reply.prompt_token_ids, reply.choices
    assert prompt_ids == [257, *b"user\nHello", 258, 10, 257, *b"assistant\n"]
    assert choice.token_ids == tiny_reference.greedy(prompt_ids, 3)
    rows = tiny_reference.logprobs(prompt_ids + choice.token_ids)
    assert reply.prompt_logprobs[0] is None
    for entry, token_id, row in zip(reply.prompt_logprobs[1:], prompt_ids[1:], rows[:-4], strict=True):
        assert_entry({int(name): item["logprob"] for name, item in entry.items()}, row, 2, token_id)
        assert entry[str(row.argmax())]["rank"] == 1
        assert entry[str(token_id)]["rank"] == 1 + (row > row[token_id]).sum()
    for item, row in zip(choice.logprobs.content, rows[-4:-1], strict=True):
        assert [top.logprob for top in item.top_logprobs] == pytest.approx(-np.sort(-row)[:4], abs=1e-3)


def test_a_final_assistant_message_can_be_continued(tiny_http):
    messages = [*CHAT, {"role": "assistant", "content": "Well"}]
    assert bytes(tiny_http.post("/tokenize", messages=messages, continue_final_message=True)["tokens"][-4:]) == b"Well"
    assert bytes(tiny_http.post("/tokenize", messages=messages)["tokens"][-10:]) == b"assistant\n"


def test_requests_in_one_batch_each_get_their_own_logprobs_and_seeds(tiny_http, tiny_reference):
    def choice(extra):
        request = {"prompt": "abc", "max_tokens": 24, "seed": 7, "ignore_eos": True, "return_token_ids": True}
        return tiny_http.post(COMPLETIONS, **request, return_tokens_as_token_ids=True, **extra)["choices"][0]

    alone = choice({})["token_ids"]
    with ThreadPoolExecutor(8) as pool:
        choices = list(pool.map(choice, [{"logprob_token_ids": [1, 200]}, {"logprobs": 5}] * 4))
    rows = tiny_reference.logprobs([*b"abc", *alone])[2:-1]
    for each, wanted in zip(choices, [(0, 1, 200), (5,)] * 4, strict=True):
        assert each["token_ids"] == alone
        for top, token_id, row in zip(each["logprobs"]["top_logprobs"], alone, rows, strict=True):
            assert_entry(by_id(top), row, *wanted, token_id)


def test_n_probs_comes_from_the_models_distribution_whatever_top_k(tiny_http, tiny_reference):
    reply = tiny_http.post("/completion", prompt="abc", n_predict=1, n_probs=50, top_k=1)
    top = {item["id"]: item["logprob"] for item in reply["completion_probabilities"][0]["top_logprobs"]}
    assert_entry(top, tiny_reference.logprobs(list(b"abc"))[-1], 50)


def test_characters_split_over_tokens_come_once_even_if_broken_or_cut(tiny_http):
    request = {"prompt": "x", "n": 16, "max_tokens": 100, "temperature": 10, "seed": 0, "logprobs": 0, "stream": True}
    request |= {"logit_bias": dict.fromkeys("😀\ufffd".encode(), 1000), "return_token_ids": True}
    choices = [event["choices"][0] for event in tiny_http.post(COMPLETIONS, **request)[:-1]]
    outputs = []
    for index in range(16):
        parts = [choice for choice in choices if choice["index"] == index]
        outputs.append(bytes(token_id for part in parts for token_id in part["token_ids"]))
        assert "".join(part["text"] for part in parts) == outputs[-1].decode(errors="replace")
        assert parts[0]["logprobs"]["tokens"][0] == f"bytes:\\x{outputs[-1][0]:x}"
    assert any(max(output.decode(errors="ignore"), default="") > "\uffff" for output in outputs)
    assert any("\ufffd".encode() in output for output in outputs)
    assert any(output.endswith(b"\xf0") for output in outputs)


def test_the_end_token_stops_a_reply_unless_ignored(tiny_http):
    request = {"prompt": "a", "max_tokens": 3, "logit_bias": {EOS_TOKEN_ID: 100}}
    assert tiny_http.post(COMPLETIONS, **request)["choices"][0]["finish_reason"] == "stop"
    assert tiny_http.post(COMPLETIONS, **request, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert tiny_http.post("/completion", **request)["stop_type"] == "eos"


def captured(http, layer, **request):
    reply = http.post(COMPLETIONS, max_tokens=0, capture={"layers": [layer]}, **request)
    return reply["choices"][0]["hidden_states"]["layers"][str(layer)]


def test_captured_embeddings_can_be_sent_back_as_the_prompt(tiny_http, tiny_reference):
    final = captured(tiny_http, "final", prompt_embeds=captured(tiny_http, 0, prompt=PROMPT))
    assert_rows_match(array_in(final), tiny_reference.states(PROMPT_IDS)["final"])


@pytest.mark.parametrize("encode", [np.ndarray.tolist, array_object])
def test_a_steering_vector_is_numbers_or_an_array_object(tiny_http, tiny_reference, encode):
    vector = np.linspace(-1, 1, 64, dtype=np.float32)
    rows = captured(tiny_http, 2, prompt=PROMPT, steer=[{"layer": 2, "vector": encode(vector), "scale": 3}])
    assert_rows_match(array_in(rows), tiny_reference.states(PROMPT_IDS)[2] + 3 * vector)


@pytest.mark.parametrize("extra", [{}, {"stream": True}, {"n": 2}])
def test_a_state_that_overflows_float16_is_a_400(tiny_http, extra):
    steer = [{"layer": 2, "vector": [1e6] * 64}]
    request = {"prompt": "abc", "steer": steer, "capture": {"layers": [2], "dtype": "float16"}}
    assert 'ask for "bfloat16" or "float32"' in tiny_http.refusal(COMPLETIONS, request | extra)


def test_the_checkpoints_temperature_comes_before_openais_default(tiny_llama, tiny_reference, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "greedy")
    (model / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    request = {"prompt": "abc", "max_tokens": 24, "seed": 0, "ignore_eos": True}
    with serve_in_thread(model=str(model), device="cpu", generation_config=True) as engine, gateway_for(engine) as http:
        unset, hot = (
            http.post(COMPLETIONS, **request, return_token_ids=True, **extra)["choices"][0]["token_ids"]
            for extra in ({}, {"temperature": 1})
        )
        llama = http.post("/completion", **request, return_tokens=True)["tokens"]
    assert unset == llama == tiny_reference.greedy(list(b"abc"), 24) != hot


def test_a_decoders_embedding_is_its_normalised_mean_final_state(tiny_http, tiny_reference):
    mean = tiny_reference.states(PROMPT_IDS)["final"].mean(axis=0)
    (item,) = tiny_http.openai.embeddings.create(model="tiny", input=PROMPT).data
    assert_rows_match([item.embedding], [mean / np.linalg.norm(mean)])


def test_refused_token_ids_are_put_down_to_another_tokenizer(tiny_http, tiny):
    def refusal(given):
        with pytest.raises(openai.BadRequestError) as caught:
            tiny_http.openai.embeddings.create(model="text-embedding-ada-002", input=given)
        return caught.value.body["message"]

    too_long = tiny.info().max_model_len + 1
    for token_ids, cause in (([9906], "token id 9906"), ([97] * too_long, "maximum context length")):
        message = refusal([token_ids])  # as langchain sends a text
        assert cause in message and "tiktoken" in message and "check_embedding_ctx_length=False" in message
    assert "tiktoken" not in refusal("a" * too_long)


def test_an_embedding_model_matches_its_reference_output():
    model = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["query: a", "Die Straße ist nass. 日本", "passage: " + "A longer one. " * 20]
    inputs = AutoTokenizer.from_pretrained(model)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        sums = (AutoModel.from_pretrained(model)(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
    with serve_in_thread(model=model, device="cpu") as engine, gateway_for(engine) as http:
        for width, options in ((384, {}), (64, {"dimensions": 64})):
            reply = http.openai.embeddings.create(model=model, input=texts, **options)
            expected = torch.nn.functional.normalize(sums[:, :width]).numpy()
            cosines = (np.array([item.embedding for item in reply.data]) * expected).sum(axis=1)
            np.testing.assert_allclose(cosines, 1, atol=1e-4)
            assert reply.usage.prompt_tokens == inputs.attention_mask.sum()
        assert "has no LM head" in http.refusal(COMPLETIONS, {"prompt": "a"})


def test_system_fingerprint_is_the_id_of_the_weights(tiny_http, tiny):
    expected = tiny.generate("a", max_tokens=1).weights_id
    whole = tiny_http.post(COMPLETIONS, prompt="a", max_tokens=1, n=2)
    usage = {"include_usage": True}
    *events, _ = tiny_http.post("/v1/chat/completions", messages=CHAT, max_tokens=2, stream=True, stream_options=usage)
    assert expected and {each["system_fingerprint"] for each in (whole, *events)} == {expected}
