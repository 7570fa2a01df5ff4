"""What the SGLang backend refuses, and how it ends. The last test kills the shared server."""

import json
import time
from contextlib import ExitStack
from urllib.request import Request, urlopen

import numpy as np
import pytest

from omni import Capture, Client, Guide, RequestError, ServerError, Steer
from tests.servers import wait_until
from tests.sglang.servers import LAYERS, assert_states, is_gone, prompt_of

EVERYTHING = Capture(LAYERS)


@pytest.fixture
def server(sglang_server):
    return sglang_server


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"capture": Capture("z.1")}, "the site 'z.1' is not captured.* add it to --capture-layers"),
        ({"capture": Capture("resid_pre.2")}, "'resid_pre.2' is not captured"),
        ({"capture": Capture([2])}, 'layer 2 is not captured.* 0, 1, 3, 4, "final"; add it to --capture-layers'),
        ({"steer": [Steer(2, np.ones(64))]}, "layer 2 is not captured"),
        ({"prompt": None, "prompt_embeds": np.ones((3, 64))}, "prompt_embeds is not supported"),
        ({"capture": Capture([1], gradient_of="metric")}, "gradient_of is not supported"),
        ({"bad_words": ["a"]}, "bad_words is not supported"),
        ({"repetition_penalty": 1.2}, "repetition_penalty is not supported"),
        ({"seed": 1, "temperature": 1}, "seed is not supported"),
        ({"guide": Guide(regex="a"), "ignore_eos": True}, "ignore_eos with guide is not supported"),
        ({"prompt": [1] * 508, "max_tokens": 0}, "508 tokens, but SGLang's maximum context length for a prompt is 506"),
        (
            {"prompt": [1] * 400, "max_tokens": 1, "prompt_logprobs": 0, "logprobs": 400},
            "400 logprobs at each of 400 prompt tokens, and the limit at that length is 327",
        ),
        (
            {"prompt": [1] * 500, "max_tokens": 0, "prompt_logprobs": 9, "logprob_token_ids": list(range(259))},
            "268 logprobs at each of 500 prompt tokens, and the limit at that length is 262",
        ),
        ({"max_tokens": 507, "capture": Capture([1], include_last=True)}, "include_last takes SGLang one token past"),
        ({"capture": Capture([1], project=np.ones((64, 4096)))}, r"2\.0\d+ MB.* 1 MB \(half of --max-buffered-mb\)"),
    ],
)
def test_what_sglang_cannot_do_is_refused_by_name(client, options, words):
    with pytest.raises(RequestError, match=words):
        client.generate(**{"prompt": [1, 2], **options})


def test_the_lens_page_gets_the_top_tokens_of_the_listed_layers(server, client):
    request = Request(
        f"{server.url}/lens/stream", b'{"prompt": "a", "max_tokens": 0}', {"Content-Type": "application/json"}
    )
    with urlopen(request) as events:
        heading, column, _ = (json.loads(line.removeprefix(b"data: ")) for line in events if line.strip())
    assert heading["layers"] == LAYERS
    expected = client.generate("a", max_tokens=0, capture=Capture(LAYERS, lens=5)).hidden
    found = [cell["top"][0][1] for cell in column["cells"]]
    np.testing.assert_allclose(found, [rows[0, 5] for rows in expected.values()], rtol=1e-4)


def test_request_that_waits_for_bytes_can_be_aborted(client):
    first = client.stream(prompt_of(480, 0), max_tokens=1, capture=EVERYTHING)
    wait_until(lambda: client.stats().buffered_bytes)  # or the second may pass it in intake
    second = client.stream(prompt_of(480, 1), max_tokens=1, capture=EVERYTHING)
    wait_until(lambda: client.stats().parked == 1)
    second.abort()
    assert [(chunk.finish_reason, len(chunk.positions)) for chunk in second] == [("abort", 0)]
    assert sum(len(chunk.positions) for chunk in first) == 480


def test_requests_that_fit_pass_one_that_waits_for_bytes(client, tiny_reference):
    large = [client.stream(prompt_of(480, seed), max_tokens=1, capture=EVERYTHING) for seed in range(2)]
    wait_until(lambda: client.stats().parked == 1)
    assert len(client.generate([1, 2], max_tokens=3, ignore_eos=True).token_ids) == 3
    assert_states(client.generate(prompt_of(20, 0), max_tokens=1, capture=EVERYTHING), tiny_reference, range(20))
    assert client.stats().parked == 1
    assert [sum(len(chunk.positions) for chunk in stream) for stream in large] == [480, 480]


def test_watch_that_could_never_hold_a_request_fails_and_the_request_runs(server, client):
    wide = Capture([1], project=np.ones((64, 4096)))
    with Client(server.address, timeout=60) as watcher, watcher.watch(wide, lossless=True) as watch:
        assert len(client.generate(prompt_of(128, "wide"), max_tokens=1).token_ids) == 1
        with pytest.raises(ServerError, match=r"needs 2\.0\d+ MB for one request.* leaves it 1 MB"):
            next(watch)


def test_special_token_in_guided_text_fails_the_request(client):
    with pytest.raises(ServerError, match="token 257 breaks the guide"):
        client.generate("Go:", guide=Guide(regex="[^z]{12}"), logit_bias={257: 100})


def test_stalled_clients_that_together_leave_no_room_give_way(server, client, tiny_reference):
    with ExitStack() as stack:
        streams = []
        for seed in range(3):  # 0.55 MB each, which is under the mark at which the buffer counts as full
            stalled = stack.enter_context(Client(server.address))
            streams.append(stalled.stream(prompt_of(440, seed), max_tokens=1, capture=EVERYTHING))
            wait_until(lambda: (stats := client.stats()).buffered_bytes > 5e5 * len(streams) and not stats.running)
        assert_states(client.generate(prompt_of(440, 3), max_tokens=1, capture=EVERYTHING), tiny_reference, range(440))
        wait_until(lambda: 1e6 < client.stats().buffered_bytes < 1.5e6)  # only one had to go
        assert sum(len(chunk.positions) for chunk in streams[2]) == 440


def test_killed_scheduler_fails_every_waiting_client_and_leaves_no_process(server):
    processes, (scheduler,) = server.descendants(), server.schedulers()
    with Client(server.address, timeout=60) as one, Client(server.address, timeout=60) as two:
        running = one.stream([1, 2], max_tokens=450, ignore_eos=True, capture=EVERYTHING)
        next(running)
        scheduler.suspend()
        unadmitted = one.stream([3, 4], max_tokens=450, ignore_eos=True, capture=EVERYTHING)
        queued = two.stream([5, 6], max_tokens=450, ignore_eos=True)
        wait_until(lambda: two.stats().waiting == 2)
        scheduler.kill()
        killed_at = time.monotonic()
        for stream in (running, unadmitted, queued):
            with pytest.raises(ServerError, match="SGLang"):
                list(stream)
        assert time.monotonic() - killed_at < 10
    assert server.process.wait(20) != 0
    wait_until(lambda: all(map(is_gone, processes)), 10)
