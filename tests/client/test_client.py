import asyncio
import itertools
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from omni import AsyncClient, Capture, Client, Engine, LaunchError, RequestError, ServerError
from tests.servers import wait_until, wait_until_idle
from tests.transport.results import ALL, assert_same


@pytest.fixture(scope="module")
def engine():
    with Engine(backend="fake", max_num_seqs=4, stream_window_mb=0.02, allow_watch=True) as engine:
        yield engine


def test_importing_the_client_does_not_import_torch():
    code = "import sys; from omni import Client; import omni.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_map_is_lazy_ordered_and_bounded(engine):
    taken = itertools.count()
    results = engine.map({"prompt": [65 + n % 26], "max_tokens": 20 - n % 20} for n in taken)
    assert [len(result.token_ids) for result in itertools.islice(results, 30)] == [20 - n % 20 for n in range(30)]
    assert next(taken) <= 30 + 2 * 4
    results.close()
    wait_until_idle(engine)


def test_map_raises_or_yields_a_failure_in_its_place(engine):
    items = ["a", "", {"max_tokens": 1}, object(), np.array([98])]
    results = list(engine.map(items, return_exceptions=True, max_tokens=np.int64(1)))
    assert [isinstance(each, RequestError) for each in results] == [False, True, True, True, False]
    lazy = engine.map(items, max_tokens=1)
    assert next(lazy).prompt_token_ids == [97]
    with pytest.raises(RequestError, match="empty"):
        next(lazy)


def test_another_thread_can_abort_a_stream(engine):
    stream = engine.stream("x", max_tokens=4000, capture=ALL)
    thread = threading.Thread(target=stream.abort)
    thread.start()
    thread.join()
    assert list(stream)[-1].finish_reason == "abort"


def test_a_request_aborted_at_once_still_has_every_key_and_its_prompt(engine):
    for _ in range(30):
        stream = engine.stream("x" * 2000, capture=Capture([1]))
        stream.abort()
        chunks = list(stream)
        assert len(chunks[0].prompt_token_ids) == 2000
        assert (chunks[-1].finish_reason, chunks[-1].hidden[1].shape) == ("abort", (0, 32))


def test_a_request_id_is_refused_while_in_use_and_free_afterwards(engine):
    stream = engine.stream("x", max_tokens=100, capture=ALL, request_id="one")
    with pytest.raises(RequestError, match="already in use"):
        engine.generate("y", request_id="one")
    assert len(list(stream)) == 100
    for prompt in "abc" * 20:
        assert engine.generate(prompt, max_tokens=1, request_id="one").prompt_token_ids == [ord(prompt)]


def test_closing_a_client_ends_its_streams_at_both_ends(engine):
    client = Client(engine.address)
    stream = client.stream("x", max_tokens=4000, capture=ALL)
    next(stream)
    client.close()
    for use in (lambda: list(stream), lambda: client.generate("x")):
        with pytest.raises(ServerError, match="closed"):
            use()
    wait_until_idle(engine)


def test_a_stream_keeps_its_client_alive(engine):
    assert len(list(Client(engine.address).stream("x", max_tokens=100, capture=ALL))) == 100
    wait_until(lambda: engine.stats().clients == 1)


def test_the_async_client_gives_the_same_answers(engine):
    options = {"max_tokens": 50, "capture": ALL}
    expected = engine.generate("async", **options)

    async def prompts():
        for prompt in ("async", "", "async"):
            yield prompt

    async def main():
        async with AsyncClient(engine.address) as client:
            assert await client.info() == engine.info()
            watch = await client.watch(Capture([1], "last_prompt"), lossless=True, topic="t")
            assert_same([await client.generate("async", topic="t", **options)], expected)
            assert np.array_equal((await anext(watch)).hidden[1], expected.hidden[1][4:5])
            watch.close()
            assert_same([chunk async for chunk in client.stream("async", **options)], expected)
            first, refused, last = [each async for each in client.map(prompts(), return_exceptions=True, **options)]
            assert (first.text, type(refused), last.text) == (expected.text, RequestError, expected.text)
            assert await client.detokenize(await client.tokenize("é")) == "é"
            assert np.array_equal(await client.embed(["a", "b"]), engine.embed(["a", "b"]))

            before = (await client.stats()).generated_tokens
            task = asyncio.create_task(client.generate("x", max_tokens=4000, capture=ALL))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.to_thread(wait_until_idle, engine)
            assert (await client.stats()).generated_tokens - before < 4000

    asyncio.run(main())


def test_an_engine_reports_why_it_cannot_start():
    with pytest.raises(LaunchError, match="did you mean 'max_num_seqs'"):
        Engine(max_num_seq=4)
    with pytest.raises(LaunchError, match="port is a setting of HTTP"):
        Engine(port=1)
    with pytest.raises(LaunchError, match="--tp applies to --backend sglang"):
        Engine(tp=2)


def test_an_engines_server_dies_with_its_owner_even_if_a_forked_worker_lives():
    code = "import omni, os; engine = omni.Engine(backend='fake'); os.fork() and print(engine.pid, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
        wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
