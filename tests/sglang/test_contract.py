"""What a client may rely on, whichever backend serves it."""

import base64
import json
import re
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

from omni import Capture, Client, Guide, Program, ServerError, Steer
from tests.chat_templates import ARGUMENTS, QUESTION, THOUGHT, TOOLS, Puppet, Template, reply
from tests.servers import wait_until
from tests.sglang.servers import BUFFERED_MB, LAYERS, assert_states, prompt_of, serve_on_sglang
from tests.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE, assert_rows_match

EVERYTHING = Capture(LAYERS)


def joined(chunks, layer):
    return np.concatenate([chunk.positions for chunk in chunks]), np.concatenate([c.hidden[layer] for c in chunks])


def test_tokens_and_rows_are_those_of_transformers(client, tiny_reference):
    prompt = prompt_of(12, "parity")
    result = client.generate(prompt, max_tokens=10, ignore_eos=True, capture=EVERYTHING)
    assert (result.token_ids, result.finish_reason) == (tiny_reference.greedy(prompt, 10), "length")
    assert list(result.hidden) == LAYERS
    assert_states(result, tiny_reference, range(21))


def test_chunked_and_repeated_prompt_gives_every_row(client, tiny_reference):
    prompt = prompt_of(100, "chunked")
    client.generate(prompt, max_tokens=1)  # so that the prefix is cached, but not its rows
    for num_cached in 0, 96:
        before = client.stats().cached_tokens
        result = client.generate(prompt, max_tokens=3, ignore_eos=True, capture=EVERYTHING)
        assert_states(result, tiny_reference, range(102))
        assert client.stats().cached_tokens - before == num_cached


def test_prefix_is_reused_when_no_row_of_it_is_owed_and_the_salt_is_the_same(client, tiny_reference):
    prompt = prompt_of(100, "cached")

    def cached_tokens(**options):
        before = client.stats().cached_tokens
        result = client.generate(prompt, max_tokens=4, ignore_eos=True, capture=Capture([3], "generated"), **options)
        assert_states(result, tiny_reference, range(100, 103))
        return client.stats().cached_tokens - before

    assert cached_tokens(cache_salt="one") == 0
    assert cached_tokens(cache_salt="one") >= 64
    assert cached_tokens(cache_salt="two") == 0


def test_requests_that_share_steps_each_get_their_own_layers_and_positions(client, tiny_reference):
    cases = [
        (Capture([3, 0], "all"), range(45)),
        (Capture(["final"], "prompt"), range(40)),
        (Capture([4], "generated"), range(40, 45)),
        (Capture([1, "final"], "last_prompt"), [39]),
        (Capture([1], [2, -3, 42, 400]), [2, 37, 42]),
        (Capture([4, 1], include_last=True), range(46)),
    ]
    items = [{"prompt": prompt_of(40, index), "capture": capture} for index, (capture, _) in enumerate(cases)]
    for result, (capture, positions) in zip(client.map(items, max_tokens=6, ignore_eos=True), cases, strict=True):
        assert (list(result.hidden), len(result.token_ids)) == (capture.layers, 6)
        assert_states(result, tiny_reference, positions)


@pytest.mark.parametrize("length", [1, 70])
def test_reading_a_prompt_generates_nothing(client, tiny_reference, length):
    result = client.generate(prompt_of(length, "read"), max_tokens=0, capture=EVERYTHING)
    assert (result.token_ids, result.finish_reason) == ([], "length")
    assert_states(result, tiny_reference, range(length))


def test_pooled_projected_and_narrowed_rows(client, tiny_reference):
    prompt, matrix = prompt_of(50, "pool"), np.random.default_rng(0).normal(size=(64, 5))
    captures = [Capture([3], pool="mean"), Capture([3], project=matrix), Capture([3], dtype="float16")]
    items = [{"prompt": prompt, "capture": capture} for capture in captures]
    pooled, projected, narrowed = client.map(items, max_tokens=5, ignore_eos=True)
    rows = tiny_reference.states(prompt + pooled.token_ids[:-1])[3]
    assert pooled.positions.tolist() == [53]
    assert_rows_match(pooled.hidden[3], rows.mean(axis=0, keepdims=True))
    assert_rows_match(projected.hidden[3], rows @ matrix)
    assert narrowed.hidden[3].dtype == np.float16
    assert_rows_match(narrowed.hidden[3], rows)


def test_a_program_that_reads_gives_its_own_sites(client, tiny_reference):
    def running(sites):
        sites["gap"] = abs(sites[3] - sites["final"])
        sites["peak"] = np.maximum.accumulate(sites["gap"][:, :4])

    prompt, captures = prompt_of(70, "program"), [Capture("gap", pool="mean"), Capture(["peak", 3], "generated")]
    items = [{"prompt": prompt, "capture": capture} for capture in captures]
    pooled, scanned = client.map(items, program=Program(running), max_tokens=5, ignore_eos=True)
    states = tiny_reference.states(prompt + pooled.token_ids[:-1])
    gap = abs(states[3] - states["final"])
    assert_rows_match(pooled.hidden["gap"], gap.mean(axis=0, keepdims=True))
    assert_rows_match(scanned.hidden["peak"], np.maximum.accumulate(gap[:, :4])[70:])


@pytest.mark.parametrize("include_last", [False, True])
def test_stop_token_ends_the_tokens_and_the_rows(client, tiny_reference, include_last):
    prompt = prompt_of(10, "stop")
    tokens = tiny_reference.greedy(prompt, 8)
    count = tokens.index(tokens[-1]) + 1
    capture = Capture(LAYERS, include_last=include_last)
    result = client.generate(prompt, max_tokens=200, ignore_eos=True, stop_token_ids=tokens[-1:], capture=capture)
    assert (result.token_ids, result.finish_reason) == (tokens[:count], "stop")
    assert_states(result, tiny_reference, range(10 + count - 1 + include_last))


@pytest.mark.parametrize(
    ("options", "num_tokens", "num_rows"),
    [({}, 1, 3), ({"capture": Capture([3], include_last=True)}, 1, 4), ({"ignore_eos": True}, 4, 6)],
)
def test_end_of_sequence(client, tiny_reference, options, num_tokens, num_rows):
    options = {"max_tokens": 4, "logit_bias": {EOS_TOKEN_ID: 100}, "capture": Capture([3]), **options}
    result = client.generate([1, 2, 3], **options)
    assert result.token_ids == [EOS_TOKEN_ID] * num_tokens
    assert_states(result, tiny_reference, range(num_rows))


def test_stop_string_is_left_out_of_the_text(client, tiny_reference):
    letters = {"logit_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 100.0), "max_tokens": 20}
    text = client.generate("stop here", **letters).text
    stop = text[8:11]
    result = client.generate("stop here", stop=stop, capture=EVERYTHING, **letters)
    assert (result.text, result.finish_reason) == (text[: text.index(stop)], "stop")
    assert_states(result, tiny_reference, range(9 + text.index(stop) + 2))


def test_logprobs_are_the_models_own_whatever_the_temperature(client, tiny_reference):
    prompt = prompt_of(70, "logprobs")
    client.generate(prompt, max_tokens=1)
    options = {"logprobs": 3, "prompt_logprobs": 1, "logprob_token_ids": [7], "temperature": 0.6, "ignore_eos": True}
    for max_tokens in (5, 0):
        result = client.generate(prompt, max_tokens=max_tokens, **options)
        tokens = prompt + result.token_ids
        expected = tiny_reference.logprobs(tokens)
        entries = [*result.prompt_logprobs, *(result.logprobs or ())]
        assert len(entries) == 70 + max_tokens and entries[0] is None
        ranks = [1 + (row > row[token]).sum() for row, token in zip(expected, prompt[1:], strict=False)]
        assert result.prompt_ranks == [None, *ranks]
        for position, entry in enumerate(entries[1:]):
            top = np.argsort(-expected[position])[: 1 if position < 69 else 3].tolist()
            ids = [tokens[position + 1], *top, 7]
            assert entry == pytest.approx({token: expected[position, token] for token in ids}, abs=1e-3)


def test_prompts_that_share_steps_each_get_their_own_ranks(client, tiny_reference):
    prompts = [prompt_of(length, f"ranks {length}") for length in (5, 9, 50, 3, 1, 20)]
    items = [{"prompt": prompt, "prompt_logprobs": None if len(prompt) == 9 else 0} for prompt in prompts]
    for prompt, result in zip(prompts, client.map(items, max_tokens=2), strict=True):
        rows = tiny_reference.logprobs(prompt)
        ranks = [1 + (row > row[token]).sum() for row, token in zip(rows, prompt[1:], strict=False)]
        assert result.prompt_ranks == ([] if len(prompt) == 9 else [None, *ranks])


def test_penalties_and_bias_follow_openais_rule(client, tiny_reference):
    prompt = prompt_of(10, "penalties")
    bias = {tiny_reference.greedy(prompt, 1)[0]: -np.inf, 65: 5.0}
    options = {"presence_penalty": 0.7, "frequency_penalty": 0.9, "logit_bias": bias}
    tokens = client.generate(prompt, max_tokens=24, ignore_eos=True, **options).token_ids
    assert len(set(tokens)) < len(tokens), "no token came twice, so the frequency penalty was not tried"
    for index, scores in enumerate(tiny_reference.logprobs(prompt + tokens)[9:-1]):
        for token, count in Counter(tokens[:index]).items():
            scores[token] -= 0.7 + 0.9 * count
        scores += [bias.get(token, 0) for token in range(VOCAB_SIZE)]
        assert tokens[index] == scores.argmax()


@pytest.mark.parametrize(
    ("cut", "num_kept"),
    [
        ({"top_k": 3}, lambda ranked: 3),
        ({"top_p": 0.2}, lambda ranked: np.searchsorted(ranked.cumsum(), 0.2 + 1e-4) + 1),
        ({"min_p": 0.4}, lambda ranked: (ranked >= 0.399 * ranked[0]).sum()),
    ],
    ids=["top_k", "top_p", "min_p"],
)
def test_sampled_tokens_stay_within_the_cut(client, tiny_reference, cut, num_kept):
    prompt = prompt_of(10, "sampling")
    result = client.generate(prompt, max_tokens=60, temperature=1, ignore_eos=True, capture=Capture([4]), **cut)
    assert_states(result, tiny_reference, range(69))
    distributions = np.exp(tiny_reference.logprobs(prompt + result.token_ids)[9:-1])
    ranks = [(row > row[token]).sum() for row, token in zip(distributions, result.token_ids, strict=True)]
    assert max(ranks) > 0
    assert all(rank < num_kept(np.sort(row)[::-1]) for rank, row in zip(ranks, distributions, strict=True))


@pytest.mark.parametrize("temperature", [0, 1])
def test_preempted_request_receives_each_position_once(client, tiny_reference, temperature):
    before = client.stats().preemptions
    prompts = [prompt_of(40, f"preempted {temperature} {index}") for index in range(4)]
    # Not `ignore_eos`, for which SGLang would set aside enough cache.
    options = {"max_tokens": 130, "temperature": temperature, "logit_bias": {EOS_TOKEN_ID: -100}}
    for result in list(client.map(prompts, capture=Capture([1, 4, "final"]), **options)):
        assert_states(result, tiny_reference, range(169))
    assert client.stats().preemptions > before


def test_longest_request_that_the_server_advertises_runs_to_its_end(client):
    longest = min(client.info().max_model_len, client.info().kv_cache_tokens)
    result = client.generate(prompt_of(longest - 10, "longest"), max_tokens=10, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (10, "length")


def test_abort_ends_one_request_and_its_work(client, tiny_reference):
    before = client.stats().computed_tokens
    aborted = client.stream(prompt_of(8, "aborted"), max_tokens=400, ignore_eos=True, capture=Capture([3]))
    chunks = [next(aborted)]
    other = client.stream(prompt_of(8, "other"), max_tokens=30, ignore_eos=True)
    aborted.abort()
    chunks += aborted
    assert chunks[-1].finish_reason == "abort"
    positions, rows = joined(chunks, 3)
    tokens = chunks[0].prompt_token_ids + [token for chunk in chunks for token in chunk.token_ids]
    assert positions.tolist() == list(range(len(positions)))
    assert_rows_match(rows, tiny_reference.states(tokens)[3][positions])
    assert sum(len(chunk.token_ids) for chunk in other) == 30
    # Had it gone on, it would have a row in each of these steps too.
    settled = client.stats().computed_tokens
    client.generate([1], max_tokens=20, ignore_eos=True)
    assert settled - before < 400 and client.stats().computed_tokens - settled <= 22


def test_stalled_reader_holds_bounded_memory_and_delays_only_itself(server, client, tiny_reference):
    prompts = [prompt_of(200, f"stalled {index}") for index in range(12)]  # 3 MB of rows
    with Client(server.address, timeout=60) as stalled:
        streams = [stalled.stream(prompt, max_tokens=4, ignore_eos=True, capture=EVERYTHING) for prompt in prompts]
        wait_until(lambda: (stats := client.stats()).parked and stats.running <= stats.parked)
        for seed in range(3):
            result = client.generate(prompt_of(200, seed), max_tokens=4, ignore_eos=True, capture=EVERYTHING)
            assert_states(result, tiny_reference, range(203))
            stats = client.stats()
            assert stats.parked and 0 < stats.buffered_bytes <= BUFFERED_MB * 2**20
        for prompt, stream in zip(prompts, streams, strict=True):
            chunks = list(stream)
            positions, rows = joined(chunks, "final")
            tokens = prompt + [token for chunk in chunks for token in chunk.token_ids]
            assert positions.tolist() == list(range(203))
            assert_rows_match(rows, tiny_reference.states(tokens[:-1])["final"])


def test_stream_can_be_read_before_an_earlier_one_of_the_same_client(client, tiny_reference):
    prompts = [prompt_of(480, f"out of order {index}") for index in range(2)]  # each takes over half of the share
    streams = [client.stream(prompt, max_tokens=1, capture=EVERYTHING) for prompt in prompts]
    for index in (1, 0):
        positions, rows = joined(list(streams[index]), 3)
        assert positions.tolist() == list(range(480))
        assert_rows_match(rows, tiny_reference.states(prompts[index])[3])


def test_http_caller_that_stops_reading_delays_no_other_and_loses_nothing(server, client, tiny_reference):
    matrix = np.random.default_rng(0).normal(size=(64, 4096)).round(1)  # so that a choice takes most of the share
    capture = {"layers": [3], "project": matrix.tolist()}
    request = {"model": "tiny", "prompt": [1, 2], "max_tokens": 48, "temperature": 0}
    address = urlsplit(server.url)
    with closing(HTTPConnection(address.hostname, address.port, timeout=60)) as stalled:
        # 8 MB in all, which is more than the sockets between hold.
        body = json.dumps(request | {"n": 8, "stream": True, "capture": capture, "ignore_eos": True})
        stalled.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = stalled.getresponse()
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=60) as api:
            (other,) = api.completions.create(**request, extra_body={"capture": capture, "ignore_eos": True}).choices
        assert client.stats().buffered_bytes > 3e5, "the sockets took the whole reply, so no caller was stalled"
        choices = [json.loads(line[6:])["choices"][0] for line in reply if line.startswith(b"data: {")]
    streamed = [[each["hidden_states"] for each in choices if each["index"] == index] for index in range(8)]
    expected = tiny_reference.states([1, 2, *tiny_reference.greedy([1, 2], 47)])[3] @ matrix
    for pieces in ([other.hidden_states], *streamed):
        data = b"".join(base64.b64decode(piece["layers"]["3"]["data"]) for piece in pieces)
        assert_rows_match(np.frombuffer(data, np.float32).reshape(-1, 4096), expected)


@pytest.mark.parametrize("lossless", [True, False])
def test_watcher_gets_its_own_layers_and_positions(server, client, tiny_reference, lossless):
    with Client(server.address) as watcher, watcher.watch(Capture([0, 4]), lossless=lossless) as watch:
        result = client.generate(prompt_of(40, "watched"), max_tokens=5, ignore_eos=True, capture=Capture([3], [41]))
        chunks = [next(watch)]
        while chunks[-1].finish_reason is None:
            chunks.append(next(watch))
    assert_states(result, tiny_reference, [41])
    positions, rows = joined(chunks, 4)
    assert positions.tolist() == list(range(44))
    assert_rows_match(rows, tiny_reference.states(result.prompt_token_ids + result.token_ids[:-1])[4])


def test_guided_output_fits_and_comes_with_its_rows(client, tiny_reference):
    result = client.generate("A code:", temperature=1, guide=Guide(regex=r"[A-C]{3}-\d{4}"), capture=EVERYTHING)
    assert re.fullmatch(r"[A-C]{3}-[0-9]{4}", result.text) and result.finish_reason == "stop"
    assert_states(result, tiny_reference, range(7 + len(result.token_ids) - 1))
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    answer = json.loads(client.generate("JSON:", guide=Guide(json=schema | {"additionalProperties": False})).text)
    assert answer in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize("reply", ["abc", ""])
def test_a_guided_replys_last_row_and_unguided_logprobs(client, tiny_reference, reply):
    options = {"capture": Capture([3], include_last=True), "logprobs": 0, "logit_bias": {97: 3}}
    result = client.generate([1, 2], guide=Guide(regex=f"({reply})"), **options)
    assert result.token_ids == [*reply.encode(), EOS_TOKEN_ID]
    assert_states(result, tiny_reference, range(3 + len(reply)))
    expected = tiny_reference.logprobs([1, 2, *result.token_ids])[1:]
    for token, entry, row in zip(result.token_ids, result.logprobs, expected, strict=False):
        assert entry == pytest.approx({token: row[token]}, abs=1e-3)


def test_guides_stay_with_their_requests_in_a_mixed_batch_with_capture(client, tiny_reference):
    patterns = [r"[0-9]{20}", None, r"[a-f]{9}-[A-F]{9}", None]
    items = [
        {"prompt": prompt_of(10 + index, "mixed"), "guide": pattern and Guide(regex=pattern)}
        for index, pattern in enumerate(patterns)
    ]
    options = {"max_tokens": 40, "logit_bias": {EOS_TOKEN_ID: -100}, "capture": Capture([1, "final"])}
    for _ in range(2):  # the second time the grammars are compiled, so all start together
        for pattern, item, result in zip(patterns, items, client.map(items, **options), strict=True):
            if pattern:
                assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"
            else:
                expected = tiny_reference.logprobs(item["prompt"] + result.token_ids)[len(item["prompt"]) - 1 : -1]
                assert result.token_ids == expected[:, :EOS_TOKEN_ID].argmax(axis=1).tolist()
            assert_states(result, tiny_reference, range(len(item["prompt"]) + len(result.token_ids) - 1))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}, {"temperature": 1e-5, "top_k": 5, "top_p": 0.9}])
def test_guide_that_allows_no_token_fails_only_its_own_request(client, sampling):
    other = client.stream([1, 2], max_tokens=100, ignore_eos=True, temperature=1)
    with pytest.raises(ServerError, match=r"breaks the guide|Grammar|short of its guide"):
        client.generate("Go:", guide=Guide(grammar='root ::= "a" loop\nloop ::= loop "b"'), **sampling)
    assert sum(len(chunk.token_ids) for chunk in other) == 100
    assert client.generate("Go:", guide=Guide(choice=["on"])).text == "on"


def test_named_tool_is_called_with_valid_arguments(server, client):
    parameters = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tool = {"type": "function", "function": {"name": "lamp", "parameters": parameters}}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as api:
        (choice,) = api.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "Hi"}],
            tools=[tool],
            tool_choice={"type": "function", "function": {"name": "lamp"}},
            max_tokens=100,
        ).choices
    (call,) = choice.message.tool_calls
    assert call.function.name == "lamp"
    assert json.loads(call.function.arguments) in ({"on": True}, {"on": False})


def test_openai_routes(server, client, tiny_reference):
    messages, limit = [{"role": "user", "content": "Hello"}], {"max_tokens": 6, "temperature": 0}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as api:
        completion = api.completions.create(model="tiny", prompt="Hello", **limit)
        chat = api.chat.completions.create(model="tiny", messages=messages, stream=True, **limit)
        chat_text = "".join(event.choices[0].delta.content or "" for event in chat if event.choices)
        embedding = api.embeddings.create(model="tiny", input="Hello").data[0].embedding
    for text, prompt in ((completion.choices[0].text, "Hello"), (chat_text, messages)):
        assert text == client.detokenize(tiny_reference.greedy(client.tokenize(prompt), 6))
    mean = tiny_reference.states(client.tokenize("Hello"))["final"].mean(axis=0)
    assert_rows_match([embedding], [mean / np.linalg.norm(mean)])


def test_both_backends_give_one_checkpoint_the_same_id(native_server, sglang_server):
    with Client(native_server.address) as native, Client(sglang_server.address, timeout=60) as sglang:
        ids = [(each.info().weights_id, each.generate([5, 6], max_tokens=1).weights_id) for each in (native, sglang)]
        assert ids[0] == ids[1] == (native.info().weights_id,) * 2 and len(ids[0][0]) == 32
        assert native.info().config_id == sglang.info().config_id


def test_a_thought_and_a_call_are_read_in_the_models_format_and_a_capture_chooses_the_thought(tmp_path):
    puppet = Puppet(Template("gptoss"), tmp_path)
    text, _ = puppet.template.script(reply(calls=[ARGUMENTS]), TOOLS)
    with serve_on_sglang(model=str(tmp_path), kv_cache_tokens=4096, max_model_len=2048) as client:
        length = len(client.tokenize([QUESTION], tools=TOOLS))
        options = {"steer": Steer(**puppet.steer(text, length)), "max_tokens": 300, "tools": TOOLS}
        result = client.generate([QUESTION], capture=Capture([1], "reasoning"), **options)
    assert (result.reasoning, json.loads(result.tool_calls[0].arguments)) == (THOUGHT, ARGUMENTS)
    thought = puppet.token_ids(f"<|channel|>analysis<|message|>{THOUGHT}<|end|>")[:-1]
    assert result.positions.tolist() == list(range(length, length + len(thought)))
