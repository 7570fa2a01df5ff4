"""What a large request may cost the gateway: memory in proportion, and turns of the event loop for everyone else."""

import asyncio
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni.config import MB
from omni.http.core.bodies import MAX_STRUCTURES, MAX_VALUES, ValueCounter
from omni.http.core.logprobs import LogprobWriter
from omni.http.core.replies import Json, json_list
from tests.http.support import array_in, encoded, gateway_for
from tests.servers import wait_until_idle

COMPLETIONS = "/v1/completions"
TEXTS = st.text('a,:[]{}"\\\0é', max_size=6)
DOCUMENTS = st.recursive(
    st.integers() | st.none() | TEXTS,
    lambda inner: st.lists(inner, min_size=1, max_size=4) | st.dictionaries(TEXTS, inner, min_size=1, max_size=4),
    max_leaves=20,
)


@pytest.fixture(scope="module")
def roomy(fake_server, fake_zmq):
    """A gateway with the default limits."""
    fake_zmq.address = fake_server.address
    with gateway_for(fake_zmq) as http:
        yield http


def send_within_allowance(http, path, body):
    """The gateway may grow by ten times the request and its reply, plus 100 MB."""
    folder, data = Path(f"/proc/{http.process.pid}"), body if isinstance(body, bytes) else json.dumps(body).encode()
    (folder / "clear_refs").write_text("5")  # resets the peak
    before = http.process.memory_info().rss
    status, text = http.send(path, data)
    peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1])
    assert peak - before < 10 * (len(data) + len(text)) + 100 * MB
    return status, json.loads(text)


def counts_in(value):
    """Values, and of those and the keys the ones that are no number or null."""
    inner = (
        [counts_in(each) for each in (value.values() if isinstance(value, dict) else value)]
        if isinstance(value, dict | list)
        else []
    )
    own = isinstance(value, dict | list | str) + (len(value) if isinstance(value, dict) else 0)
    return 1 + sum(each[0] for each in inner), own + sum(each[1] for each in inner)


@settings(deadline=None)
@given(DOCUMENTS, st.integers(1, 9))
def test_values_are_counted_wherever_the_body_is_cut(document, piece_size):
    body, counter = json.dumps(document).encode(), ValueCounter()
    for start in range(0, len(body), piece_size):
        counter.feed(body[start : start + piece_size])
    assert (counter.num_values, counter.num_structures) == counts_in(document)


@pytest.mark.parametrize(
    ("path", "field", "item", "count", "limit"),
    [
        ("/v1/chat/completions", b"messages", b'{"role":"user","content":"a"}', 1_200_000, MAX_STRUCTURES),
        ("/v1/embeddings", b"input", b"[]", 5_000_000, MAX_STRUCTURES),
        ("/detokenize", b"tokens", b"-9", 10_000_000, MAX_VALUES),
    ],
)
def test_a_body_of_very_many_values_is_refused_undecoded(roomy, path, field, item, count, limit):
    status, reply = send_within_allowance(roomy, path, b'{"%b":[%b%b]}' % (field, (item + b",") * count, item))
    assert status == 413
    assert str(limit) in reply["error"]["message"]


def test_long_strings_pass_whatever_they_hold(roomy):
    status, _ = send_within_allowance(roomy, COMPLETIONS, {"prompt": "a", "user": '{"a": [1, 2]}\\,' * MAX_STRUCTURES})
    assert status == 200


@pytest.mark.parametrize(
    "large", [{"cache_salt": "x" * 2 * MB}, {"logit_bias": dict.fromkeys(range(200, 2200), -1)}], ids=["text", "bias"]
)
def test_the_choices_of_a_large_request_do_not_multiply_it(roomy, fake_zmq, large):
    status, reply = send_within_allowance(
        roomy, COMPLETIONS, {"prompt": "a", "n": 200, "max_tokens": 2, "seed": 0} | large
    )
    assert status == 200
    expected = fake_zmq.map({"prompt": "a", "seed": seed, "max_tokens": 2, "temperature": 1} for seed in range(200))
    assert [choice["text"] for choice in reply["choices"]] == [result.text for result in expected]
    wait_until_idle(fake_zmq)


def test_a_long_reply_with_states_is_whole_though_held_and_sent_in_pieces(fake_http, fake_zmq):
    options = {"max_tokens": 700, "temperature": 0, "logprobs": 1, "capture": {"layers": [0, 2]}}
    expected = fake_zmq.generate("z" * 1200, **options)
    (choice,) = fake_http.post(COMPLETIONS, prompt="z" * 1200, **options)["choices"]
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == expected.text
    assert choice["hidden_states"]["positions"] == list(range(1899))
    for layer, rows in expected.hidden.items():
        np.testing.assert_array_equal(array_in(choice["hidden_states"]["layers"][str(layer)]), rows, strict=True)


@settings(deadline=None, max_examples=30)
@given(st.lists(DOCUMENTS, max_size=3))
def test_text_encoded_in_pieces_is_the_json_of_its_content(documents):
    content = {"\0": asyncio.run(json_list(documents)), "plain": documents}
    assert json.loads(encoded(content)) == {"\0": documents, "plain": documents}


def turns_and_peak(work):
    """How often another task ran during the work, and the most memory that the work held."""

    async def run():
        task, turns = asyncio.ensure_future(work), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        return task.result(), turns

    tracemalloc.start()
    try:
        return *asyncio.run(run()), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Numerals:
    async def spell(self, token_ids):
        return {token_id: b"%d" % token_id for token_id in token_ids}


@pytest.mark.parametrize("shape", ["for_prompt", "for_chat", "for_completion"])
def test_logprobs_are_written_in_turns_and_held_only_as_text(shape, monkeypatch):
    monkeypatch.setattr("omni.http.core.pacing._SLICE_SECONDS", -1)
    entries = [{token_id: -token_id / 7 for token_id in range(50)}] * 400
    ranks = [[1] * 400] if shape == "for_prompt" else []
    written, turns, peak = turns_and_peak(getattr(LogprobWriter(Numerals()), shape)([0] * 400, entries, *ranks, 50))
    assert turns > 400
    assert peak < 1.5 * len(encoded(written))


def test_states_are_sent_in_turns_and_never_held_as_text(monkeypatch):
    monkeypatch.setattr("omni.http.core.pacing._SLICE_SECONDS", -1)
    rows, sizes = np.zeros((8000, 1000), np.float32), []

    async def send(message):
        sizes.append(len(message.get("body", b"")))

    async def reply():
        await Json({"rows": rows})({}, None, send)

    _, turns, peak = turns_and_peak(reply())
    assert sum(sizes) > rows.nbytes
    assert turns > 100
    assert peak < 4 * MB
