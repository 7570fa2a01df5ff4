"""The routes' shapes and rules, on the fake backend, against the same requests over ZMQ."""

import base64
import time

import numpy as np
import openai
import pytest

from omni import Capture
from tests.http.support import CHAT, array_in

COMPLETIONS, CHATS, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [("ab", ["ab"]), (["ab", "c"], ["ab", "c"]), ([97, 98], ["ab"]), ([[97, 98], [99]], ["ab", "c"])],
)
@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_gets_n_choices_in_order(fake_http, fake_zmq, prompt, texts, stream):
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    reply = fake_http.openai.completions.create(model="any", prompt=prompt, n=3, seed=5, stream=stream, **usage)
    parts = list(reply) if stream else [reply]
    expected = [fake_zmq.generate(t, max_tokens=16, temperature=1, seed=s).text for t in texts for s in (5, 6, 7)]
    choices = [choice for part in parts for choice in part.choices]
    assert ["".join(c.text for c in choices if c.index == index) for index in range(len(expected))] == expected
    assert len(set(expected)) == len(expected)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"] * len(expected)
    assert (parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens) == (
        len("".join(texts)),
        16 * len(expected),
    )
    assert {(part.id, part.model, part.object) for part in parts} == {(parts[0].id, "fake", "text_completion")}


def test_a_chat_is_the_same_whole_streamed_and_over_zmq(fake_http, fake_zmq):
    expected = fake_zmq.generate(CHAT, max_tokens=9, temperature=1, seed=1, logprobs=2)
    request = {"model": "fake", "messages": CHAT, "max_completion_tokens": 9, "seed": 1}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = fake_http.openai.chat.completions.create(**request)
    with fake_http.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    for reply in (whole, streamed):
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            expected.text,
            "length",
        )
        assert reply.usage.total_tokens == len(expected.prompt_token_ids) + 9
        for item, token_id, entry in zip(choice.logprobs.content, expected.token_ids, expected.logprobs, strict=True):
            assert (item.token, item.bytes, item.logprob) == (chr(token_id), [token_id], entry[token_id])
            assert [top.logprob for top in item.top_logprobs] == sorted(entry.values(), reverse=True)[:2]


def test_without_a_limit_a_reply_fills_the_context(fake_http):
    prompt, greedy = "x" * 1900, {"temperature": 0}
    chat = fake_http.post(CHATS, messages=[{"role": "developer", "content": prompt}], return_token_ids=True, **greedy)
    assert chat["usage"]["total_tokens"] == 2000
    assert bytes(chat["prompt_token_ids"]).startswith(b"system: x")
    assert bytes(chat["choices"][0]["token_ids"]).decode() == chat["choices"][0]["message"]["content"]
    assert fake_http.post(COMPLETIONS, prompt=prompt, max_tokens=None, **greedy)["usage"]["total_tokens"] == 2000
    assert fake_http.post("/completion", prompt=prompt, n_predict=-1, **greedy)["tokens_predicted"] == 100


def test_a_chat_has_one_set_of_prompt_logprobs_whatever_n(fake_http):
    one, three = (fake_http.post(CHATS, messages=CHAT, max_tokens=1, prompt_logprobs=2, n=n) for n in (1, 3))
    assert three["prompt_logprobs"] == one["prompt_logprobs"]
    assert [set(choice) for choice in three["choices"]] == [set(one["choices"][0])] * 3


def test_usage_can_come_with_every_event(fake_http):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, done = fake_http.post(COMPLETIONS, prompt="a", max_tokens=3, stream=True, stream_options=options)
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 3]
    assert (events[-1]["choices"], done) == ([], "[DONE]")


def test_no_part_of_a_stop_string_is_streamed(fake_http, fake_zmq):
    text = fake_zmq.generate("a", max_tokens=12).text
    request = {"prompt": "a", "temperature": 0, "stop": ["never", text[5:8]], "stream": True}
    parts = list(fake_http.openai.completions.create(model="fake", **request))
    assert ("".join(part.choices[0].text for part in parts), parts[-1].choices[0].finish_reason) == (text[:5], "stop")
    events = fake_http.post("/completion", **request)
    assert "".join(event["content"] for event in events) == text[:5]
    assert (events[-1]["stop_type"], events[-1]["stopping_word"]) == ("word", text[5:8])


def test_listed_tokens_are_named_by_id(fake_http, fake_zmq):
    expected = fake_zmq.generate("a", max_tokens=2, logprob_token_ids=[65, 66])
    reply = fake_http.post(COMPLETIONS, prompt="a", max_tokens=2, temperature=0, logprob_token_ids=[65, 66])
    top = [{f"token_id:{token_id}": value for token_id, value in entry.items()} for entry in expected.logprobs]
    assert reply["choices"][0]["logprobs"]["top_logprobs"] == top
    reply = fake_http.post(
        COMPLETIONS, prompt="a", max_tokens=2, temperature=0, logprobs=0, return_tokens_as_token_ids=True
    )
    assert reply["choices"][0]["logprobs"]["tokens"] == [f"token_id:{token_id}" for token_id in expected.token_ids]


def test_llama_cpp_replies_are_the_same_whole_streamed_and_over_zmq(fake_http, fake_zmq):
    expected = fake_zmq.generate("abc", max_tokens=4, temperature=1, seed=3, logprobs=0)
    request = {"prompt": "abc", "n_predict": 4, "seed": 3, "n_probs": 3, "cache_prompt": True, "grammar": ""}
    whole, events = fake_http.post("/completion", **request), fake_http.post("/completion", stream=True, **request)
    assert whole["content"] == "".join(event["content"] for event in events) == expected.text
    assert [event["stop"] for event in events] == [False] * 4 + [True]
    for last in (whole, events[-1]):
        assert [last[name] for name in ("stop", "stop_type", "tokens_predicted", "tokens_evaluated")] == [
            True,
            "limit",
            4,
            3,
        ]
    items = whole["completion_probabilities"]
    assert items == [item for event in events[:-1] for item in event["completion_probabilities"]]
    assert [(item["id"], item["token"]) for item in items] == list(zip(expected.token_ids, expected.text, strict=True))
    assert [{item["id"]: item["logprob"]} for item in items] == expected.logprobs
    assert [set(top) for top in items[0]["top_logprobs"]] == [{"id", "token", "bytes", "logprob"}] * 3


def test_llama_cpp_takes_several_prompts_and_its_own_logit_bias(fake_http):
    replies = fake_http.post(
        "/completion", prompt=["a", "b"], n_predict=2, logit_bias=[[65, 100], [66, 200], [66, False]]
    )
    assert [(reply["index"], reply["content"]) for reply in replies] == [(0, "AA"), (1, "AA")]


def test_tokenize_and_detokenize_answer_both_dialects(fake_http, fake_zmq):
    assert fake_http.post("/tokenize", prompt="hé") == {"tokens": [104, 233], "count": 2, "max_model_len": 2000}
    assert fake_http.post("/tokenize", content="hé")["tokens"] == [104, 233]
    assert fake_http.post("/tokenize", content="")["tokens"] == []
    assert fake_http.post("/tokenize", content="é", with_pieces=True)["tokens"] == [{"id": 233, "piece": "é"}]
    assert fake_http.post("/tokenize", messages=CHAT)["tokens"] == fake_zmq.tokenize(CHAT)
    assert fake_http.post("/detokenize", tokens=[104, 233]) == {"prompt": "hé", "content": "hé"}


@pytest.mark.parametrize(("path", "prompt"), [(COMPLETIONS, {"prompt": "abc"}), (CHATS, {"messages": CHAT})])
@pytest.mark.parametrize("stream", [False, True])
def test_captured_states_come_as_base64_with_their_positions(fake_http, fake_zmq, path, prompt, stream):
    capture = {"layers": [3, "final"], "dtype": "float16"}
    expected = fake_zmq.generate(*prompt.values(), max_tokens=4, capture=capture)
    reply = fake_http.post(path, **prompt, max_tokens=4, temperature=0, capture=capture, stream=stream)
    parts = [part["choices"][0]["hidden_states"] for part in (reply[:-1] if stream else [reply])]
    assert [position for part in parts for position in part["positions"]] == expected.positions.tolist()
    for layer, rows in expected.hidden.items():
        actual = np.concatenate([array_in(part["layers"][str(layer)]) for part in parts])
        np.testing.assert_array_equal(actual, rows, strict=True)


def test_a_watcher_takes_a_topics_states_under_the_replys_id(fake_http, fake_zmq):
    with fake_zmq.watch(Capture([1]), lossless=True, topic="probe") as watch:
        fake_http.post(COMPLETIONS, prompt="another topic")
        reply = fake_http.post(COMPLETIONS, prompt="abc", max_tokens=1, n=2, topic="probe")
        chunks = [next(watch), next(watch)]
    assert {(each.request_id, len(each.hidden[1])) for each in chunks} == {(f"{reply['id']}-{i}", 3) for i in (0, 1)}
    assert "hidden_states" not in reply["choices"][0]


@pytest.mark.parametrize(
    ("given", "texts"),
    [("ab", ["ab"]), (["cde", "ab"], ["cde", "ab"]), ([97, 98], ["ab"]), ([[99, 100, 101], [97]], ["cde", "a"])],
)
def test_embeddings_keep_their_order_in_every_input_form(fake_http, fake_zmq, given, texts):
    reply = fake_http.openai.embeddings.create(model="fake", input=given)
    np.testing.assert_array_equal([item.embedding for item in reply.data], fake_zmq.embed(texts))
    assert [item.index for item in reply.data] == list(range(len(texts)))
    assert reply.usage.total_tokens == len("".join(texts))
    assert abs(reply.created - time.time()) < 600


def test_embeddings_are_cut_then_normalised_and_base64_is_little_endian(fake_http, fake_zmq):
    mean = fake_zmq.generate("abc", max_tokens=0, capture=Capture([2])).hidden[2].mean(axis=0)[:8]
    request = {"input": "abc", "dimensions": 8, "layer": 2}
    floats = fake_http.post(EMBEDDINGS, **request)["data"][0]["embedding"]
    packed = fake_http.post(EMBEDDINGS, **request, encoding_format="base64")["data"][0]["embedding"]
    np.testing.assert_allclose(floats, mean / np.linalg.norm(mean), atol=1e-6)
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == floats


def test_the_model_is_listed(fake_http):
    (model,) = fake_http.openai.models.list()
    assert (model.id, model.max_model_len) == ("fake", 2000)
    assert fake_http.openai.models.retrieve("fake") == model
    with pytest.raises(openai.NotFoundError, match="org/other"):
        fake_http.openai.models.retrieve("org/other")
    assert fake_http.send("/health")[0] == 200


def test_a_base_url_without_v1_works_as_one_with_it(fake_http, fake_server):
    def replies(client):
        options = {"model": "fake", "max_tokens": 3, "seed": 1}
        return [
            client.completions.create(prompt="a", **options).choices,
            client.chat.completions.create(messages=CHAT, **options).choices,
            client.embeddings.create(model="fake", input="a").data,
            client.models.list().data,
            client.models.retrieve("fake"),
        ]

    before = fake_server.calls
    assert replies(fake_http.openai.with_options(base_url=fake_http.url)) == replies(fake_http.openai)
    assert (fake_server.calls - before)[CHATS] == 2
    assert "Speak stage" in fake_http.refusal("/audio/speech", {"input": "a"})


def test_fields_that_change_nothing_are_accepted(fake_http):
    request = {"prompt": "a", "seed": 1}
    idle = {"user": "u", "suffix": None, "best_of": 1, "min_tokens": 0, "use_beam_search": False, "unheard_of": None}
    assert (
        fake_http.post(COMPLETIONS, **request, **idle)["choices"] == fake_http.post(COMPLETIONS, **request)["choices"]
    )


LONG = "x" * 1999


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (COMPLETIONS, {"prompt": ""}, "prompt is empty"),
        (COMPLETIONS, {"prompt": ["a", []]}, "prompt[1] is empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[0]"),
        (COMPLETIONS, {"prompt": [[{"role": "user", "content": "a"}]]}, "prompt[0]"),
        (COMPLETIONS, {"prompt": [-1]}, "token id -1"),
        (COMPLETIONS, {"prompt": [[1], [2**21]], "stream": True}, "token id 2097152"),
        (COMPLETIONS, {"prompt": "a", "capture": {"layers": [5]}}, "layer 5 is out of range"),
        (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', "JSON"),
        (COMPLETIONS, {"prompt": "a", "temperature": -1, "stream": True}, "temperature is -1"),
        (COMPLETIONS, {"prompt": "a", "temprature": 0}, "did you mean 'temperature'?"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        (COMPLETIONS, {"prompt": "a", "best_of": 2}, "best_of 2"),
        (COMPLETIONS, {"prompt": "a", "use_beam_search": True}, "use_beam_search"),
        (COMPLETIONS, {"prompt": "a", "n": 10**9}, "at most 2048"),
        (COMPLETIONS, {"prompt": LONG, "max_tokens": 2}, "make 2001, but this model's maximum context length is 2000"),
        (COMPLETIONS, {"prompt_embeds": {"dtype": "float32", "shape": [1, 32], "data": "AAAA"}}, "takes 128 bytes"),
        (CHATS, {"messages": []}, "messages is empty"),
        (CHATS, {"messages": [{"role": "user", "content": LONG}], "stream": True}, "maximum context length"),
        (CHATS, {"messages": CHAT, "top_logprobs": 2}, "needs logprobs"),
        (CHATS, {"messages": CHAT, "web_search_options": {}}, "web_search_options"),
        (CHATS, {"messages": [{"role": "user", "content": [{"type": "image", "image": __file__}]}]}, "type 'image'"),
        ("/tokenize", {"messages": [{"role": "user", "content": [{"type": "audio", "audio": __file__}]}]}, "'audio'"),
        ("/tokenize", {"messages": CHAT, "chat_template_kwargs": {"messages": 1}}, "can't set 'messages'"),
        ("/tokenize", {"prompt": "a", "content": "a"}, "exactly one"),
        ("/detokenize", {"tokens": [-1]}, "token id -1"),
        ("/completion", {"prompt": LONG + "xx"}, "exceeds the available context size"),
        ("/completion", {"prompt": LONG + "xx", "stream": True}, "exceeds the available context size"),
        ("/completion", {"prompt": "a", "mirostat": 2}, "mirostat"),
        ("/lens/stream", {"prompt": "x" * 100_000}, "100000 characters"),
        (EMBEDDINGS, {"input": "a", "cache_salt": "x" * 5000}, "4096"),
        (EMBEDDINGS, {"input": ""}, "input is empty"),
        (EMBEDDINGS, {"input": []}, "input is empty"),
        (EMBEDDINGS, {"input": "a", "dimensions": 33}, "1 to 32"),
        (EMBEDDINGS, {"input": ["a", LONG + "xx"]}, "maximum context length"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_cause(fake_http, path, body, words):
    assert words in fake_http.refusal(path, body)


@pytest.mark.parametrize("path", ["/", "/health", "/v1/models", "/v1/models/fake", "/metrics", "/docs", "/lens"])
def test_a_get_route_answers_head_with_no_body(fake_http, path):
    response = fake_http.respond(path, method="HEAD")
    assert (response.status, response.text) == (200, "")
    assert response.headers["content-type"] == fake_http.respond(path).headers["content-type"]
