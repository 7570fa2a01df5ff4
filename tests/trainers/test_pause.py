"""Pausing, resuming and resetting the prefix cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from omni import Capture, Client, RequestError, ServerError
from tests.servers import launch, serve_in_thread, wait_until, wait_until_idle
from tests.tiny_models import assert_rows_match

PROMPT = list(range(40, 80))
LONG = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(serve, tiny_llama):
    with serve(model=str(tiny_llama), device="cpu", allow_load=True) as client:
        yield client


@pytest.fixture
def client(server):
    yield server
    server.resume()
    wait_until_idle(server)


def test_keep_freezes_a_request_and_queues_the_next_for_the_weights_that_follow(client, tiny_llama, tiny_reference):
    weights = load_file(tiny_llama / "model.safetensors")
    before, running = client.info().weights_id, client.stream(PROMPT, capture=Capture([2]), **LONG)
    chunks = [next(running)]
    client.pause("keep")
    generated = client.stats().generated_tokens
    queued, given_up = client.stream(PROMPT, max_tokens=1), client.stream(PROMPT)
    given_up.abort()
    assert list(given_up)[-1].finish_reason == "abort"
    client.update_weights({"model.norm.weight": 2 * weights["model.norm.weight"]})
    assert (client.stats().paused, client.stats().generated_tokens) == (1, generated)
    client.resume()
    chunks += running
    assert (chunks[0].weights_id, next(queued).weights_id) == (before, client.info().weights_id)
    token_ids = [each for chunk in chunks for each in chunk.token_ids]
    assert [each for chunk in chunks for each in chunk.positions.tolist()] == list(range(len(PROMPT) + 199))
    assert_rows_match(chunks[-1].hidden[2][-1], tiny_reference.states(PROMPT + token_ids[:-1])[2][-1])
    list(queued)
    assert client.info().weights_id != before


@pytest.mark.parametrize(("mode", "reason"), [("wait", "length"), ("abort", "abort")])
def test_wait_and_abort_leave_nothing_running_and_refuse_what_comes(client, mode, reason):
    client.pause("keep")
    with ThreadPoolExecutor() as threads:
        results = [threads.submit(client.generate, PROMPT, **LONG) for _ in range(2)]
        wait_until(lambda: client.stats().waiting == 2)
        client.pause(mode)
        assert (client.stats().running, client.stats().waiting) == (0, 0)
        assert [each.result().finish_reason for each in results] == [reason] * 2
    with pytest.raises(ServerError, match="the server is paused"):
        client.generate(PROMPT)
    client.resume()
    assert client.generate(PROMPT, max_tokens=1).token_ids and not client.stats().paused


@pytest.mark.native("SGLang reserves a reply's bytes, and so never parks a running request")
def test_a_later_pause_does_not_answer_one_that_waits(tiny_llama):
    with serve_in_thread(model=str(tiny_llama), device="cpu", allow_load=True, stream_window_mb=0.01) as client:
        unread = client.stream(PROMPT, capture=Capture([1]), **LONG)
        wait_until(lambda: client.stats().parked)
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(client.pause, "wait")
            wait_until(lambda: client.stats().paused)
            client.pause("keep")
            client.resume()
            assert "resumed before it had paused" in str(waiting.exception())
        unread.close()


def test_no_request_after_a_reset_finds_what_was_cached_before(client):
    def cached_tokens(salt=None):
        before = client.stats().cached_tokens
        client.generate([7] * 40, max_tokens=1, cache_salt=salt)
        return client.stats().cached_tokens - before

    assert (cached_tokens(), bool(cached_tokens())) == (0, True)
    client.reset_prefix_cache()
    assert (cached_tokens(), bool(cached_tokens()), cached_tokens("other")) == (0, True, 0)


def test_each_needs_allow_load(tiny):
    for call in tiny.pause, tiny.resume, tiny.reset_prefix_cache:
        with pytest.raises(RequestError, match="launch it with --allow-load"):
            call()
    assert not tiny.stats().paused


@pytest.mark.native("the main loop is the same on both")
def test_a_paused_server_that_is_told_to_stop_finishes_its_requests(tiny_llama):
    with launch("--model", tiny_llama, "--allow-load", "--no-http") as process, Client(process.address) as client:
        client.pause("keep")
        queued = client.stream(PROMPT, max_tokens=3)
        wait_until(lambda: client.stats().waiting == 1)
        process.terminate()
        assert list(queued)[-1].finish_reason == "length"
