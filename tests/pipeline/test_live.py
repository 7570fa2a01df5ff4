"""Live input: once and in order, under credit."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from omni import AsyncClient, Client, RequestError
from omni.pipeline import Chunk, Pipeline
from omni.transport.messages import INPUT_WINDOW_BYTES, Input
from omni.transport.streams import InputQueue
from tests.media.speech import RATE, said
from tests.pipeline.support import stage
from tests.servers import serve_in_thread, wait_until_idle
from tests.transport.proxy import CuttingProxy

LEFT = {"stages": ["left"]}


@pytest.fixture(scope="module")
def pipeline():
    stages = [stage("left", "Echo"), stage("right", "Echo", after=[]), stage("turn", "DetectTurn", after=[])]
    with Pipeline(stages, zmq="tcp://127.0.0.1:*") as pipeline:
        yield pipeline
        wait_until_idle(pipeline)


def numbered(number, size=1):
    return Chunk(text=str(number)).with_data(values=np.full(size, number, np.float32))


def send_all(stream, count, size):
    for number in range(count):
        assert stream.send(numbered(number, size))
    stream.end()


def test_every_root_answers_each_chunk_before_the_next_is_sent(pipeline):
    with pipeline.open(stages=["left", "right"]) as stream:
        for number in range(5):
            stream.send(numbered(number))
            assert {(chunk.stage, chunk.text) for chunk in (next(stream), next(stream))} == {
                ("left", str(number)),
                ("right", str(number)),
            }
        stream.end()
        assert [(chunk.text, chunk.finish_reason) for chunk in stream] == [("", "stop")]
        with pytest.raises(RequestError, match="already ended"):
            stream.send(numbered(5))


def test_input_survives_a_connection_that_keeps_breaking(pipeline):
    rng = random.Random(0)
    proxy = CuttingProxy(pipeline.address, lambda: rng.randrange(100_000, 600_000))
    with Client(proxy.address) as client, client.open(**LEFT) as stream, ThreadPoolExecutor() as pool:
        sending = pool.submit(send_all, stream, 200, 5000)
        values = [chunk.data["values"] for chunk in stream if chunk.data]
        sending.result()
    proxy.close()
    assert proxy.num_cuts > 5
    np.testing.assert_array_equal(values, np.arange(200)[:, None].repeat(5000, 1))


def test_a_slow_stage_holds_back_its_own_sender_and_no_other(pipeline, tmp_path):
    sent = []
    with (
        pipeline.open(**LEFT, stage_options={"left": {"gate": str(tmp_path / "open")}}) as stream,
        ThreadPoolExecutor() as pool,
    ):
        sending = pool.submit(lambda: [sent.append(stream.send(numbered(number, 1 << 16))) for number in range(40)])
        with pipeline.open(**LEFT) as other:
            send_all(other, 3, INPUT_WINDOW_BYTES)  # each is larger than the window
            assert "".join(chunk.text for chunk in other) == "012"
        time.sleep(0.3)
        assert len(sent) <= 9  # a window at each of two hops, and one between them
        (tmp_path / "open").touch()
        sending.result()
        stream.end()
        assert [chunk.text for chunk in stream if chunk.data] == list(map(str, range(40)))


def test_a_sender_is_released_when_its_request_is_over(pipeline, tmp_path):
    with pipeline.open(**LEFT, stage_options={"left": {"stop_after": 2}}) as stream:
        while stream.send(numbered(1, 1 << 16)):
            pass
        assert "".join(chunk.text for chunk in stream) == "11"
    with (
        pipeline.open(**LEFT, stage_options={"left": {"gate": str(tmp_path / "never")}}) as stream,
        ThreadPoolExecutor() as pool,
    ):
        sending = pool.submit(lambda: [stream.send(numbered(1, 1 << 16)) for _ in range(40)])
        time.sleep(0.2)
        stream.abort()
        assert not sending.result()[-1]
        assert list(stream)[-1].finish_reason == "abort"


def test_a_bad_chunk_fails_its_call_and_not_the_request(pipeline):
    async def run():
        async with AsyncClient(pipeline.address) as client, client.open(**LEFT) as stream:
            for bad in ("text", Chunk(sample_rate="fast"), Chunk(data={"x": np.array([object()])})):
                with pytest.raises(RequestError):
                    await stream.send(bad)
            await stream.send(numbered(7))
            await stream.end()
            return "".join([chunk.text async for chunk in stream])

    assert asyncio.run(run()) == "7"


def test_one_model_refuses_live_input_by_name():
    with serve_in_thread(model="fake", backend="fake") as client, client.open("Hi") as stream:
        stream.send(numbered(0))
        with pytest.raises(RequestError, match="pipeline"):
            next(stream)


def test_the_server_drops_repeats_and_gaps_and_refuses_a_flood():
    acknowledged = []
    queue = InputQueue(acknowledged.append)
    for seq in (0, 0, 2, 1):
        queue.put(Input("r", seq, {"text": str(seq)}))
    assert [queue.take() for _ in range(3)] == [{"text": "0"}, {"text": "1"}, None]
    assert acknowledged[-1] == 2
    with pytest.raises(RequestError, match="unacknowledged"):
        for seq in range(2, 5):
            queue.put(Input("r", seq, {"text": "x" * INPUT_WINDOW_BYTES}))


def test_the_voice_activity_stage_passes_one_turn_on(pipeline):
    speech, quiet = said("What is the capital of France?"), np.zeros(2 * RATE, np.float32)

    def run(*parts, **options):
        with pipeline.open(stages=["turn"], stage_options={"turn": options}) as stream:
            for piece in np.array_split(np.concatenate(parts), 50):
                stream.send(Chunk(sample_rate=RATE).with_data(audio=piece))
            stream.end()
            chunks = list(stream)
        return sum(len(chunk.data.get("audio", ())) for chunk in chunks) / 16_000, chunks[-1].finish_reason

    seconds = len(speech) / RATE
    assert run(quiet, speech, quiet, speech) == (pytest.approx(0.3 + seconds + 0.5, abs=0.25), "stop")
    assert run(quiet, speech, quiet, silence_duration_ms=1500)[0] == pytest.approx(0.3 + seconds + 1.5, abs=0.25)
    assert run(quiet) == (0, "no_speech")
