"""Choices on a server that has room for only one at a time, as SGLang has for large outputs."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from omni import Capture, RequestError
from omni.client.chunks import Chunk, join_chunks
from omni.errors import UnavailableError
from omni.http.core import choices
from omni.http.core.errors import RequestLog, current_request
from omni.http.core.metrics import Metrics

NUM_CHUNKS = 20


class OneAtATime:
    def __init__(self):
        self.room = asyncio.Lock()
        self.num_made = 0

    def stream(self, prompt, **_):
        return Stream(self, prompt)


class Stream:
    def __init__(self, server, prompt):
        self._chunks = self._make(server, prompt)

    def __aiter__(self):
        return self._chunks

    def __anext__(self):
        return anext(self._chunks)

    def close(self):
        pass

    async def _make(self, server, prompt):
        async with server.room:
            if prompt == "bad":
                raise RequestError("refused")
            for number in range(NUM_CHUNKS):
                server.num_made += 1
                weights_id = "new" if prompt == "late" else "old"
                yield Chunk(token_ids=[number], hidden={0: np.zeros((1, 100), np.uint8)}, weights_id=weights_id)


def choices_on(server, *prompts):
    current_request.set(RequestLog("POST /v1/completions"))
    service = SimpleNamespace(
        client=server, metrics=Metrics(), info=SimpleNamespace(max_model_len=100, stages={"only": "generate"})
    )
    return choices.Choices(service, "id", prompts, {"capture": Capture([0])})


def finish(work):
    return asyncio.run(asyncio.wait_for(work, 10))


def test_choices_that_do_not_fit_together_all_finish():
    collected = finish(choices_on(OneAtATime(), "a", "b", "c").collect())
    assert [join_chunks(chunks).token_ids for chunks in collected] == [list(range(NUM_CHUNKS))] * 3


def test_the_last_choices_refusal_comes_before_any_chunk():
    with pytest.raises(RequestError, match="refused"):
        finish(anext(choices_on(OneAtATime(), "a", "bad").chunks()))


def test_what_is_held_for_a_late_choice_is_bounded(monkeypatch):
    monkeypatch.setattr(choices, "_MAX_HELD_BYTES", 300)
    server = OneAtATime()

    async def read():
        return [server.num_made async for _ in choices_on(server, "a", "b").chunks()]

    num_made = finish(read())
    assert len(num_made) == 2 * NUM_CHUNKS
    assert max(made - num_read for num_read, made in enumerate(num_made)) < NUM_CHUNKS / 2


def test_choices_from_before_and_after_an_update_do_not_make_one_reply():
    with pytest.raises(UnavailableError, match="weights were updated"):
        finish(choices_on(OneAtATime(), "a", "late").collect())
