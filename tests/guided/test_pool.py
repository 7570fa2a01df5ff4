"""The queue of compiles, behind a real intake, with workers that wait until the test lets them go."""

import threading
from types import SimpleNamespace

import pytest

from omni import Guide, RequestError
from omni.config import ServerConfig
from omni.guided.pool import NUM_WORKERS, GrammarPool
from omni.server.intake import Intake
from omni.transport.messages import Options, Submit
from tests.servers import wait_until


@pytest.fixture
def stalled(monkeypatch, byte_tokenizer):
    """Every worker is busy, and two more guides may wait."""
    go, begun = threading.Event(), []

    def start(_pool):
        begun.append(None)
        go.wait(30)
        raise RequestError("it reached a worker")

    monkeypatch.setattr(GrammarPool, "_start", start)
    monkeypatch.setattr("omni.guided.pool.MAX_QUEUED", 2)
    monkeypatch.setattr("omni.server.intake.PromptEncoder", lambda *_: SimpleNamespace(has_media=lambda _: False))
    monkeypatch.setattr(
        Intake,
        "_accept",
        lambda _, submit, __: SimpleNamespace(options=submit.options, expected=SimpleNamespace(preamble=None)),
    )
    info = SimpleNamespace(vocab_size=1, generates=True)
    intake = Intake(ServerConfig(), SimpleNamespace(info=info, tokenizer=byte_tokenizer))

    def ask(regex):
        return intake.accept(Submit(request_id="", prompt="Hello", options=Options(guide=Guide(regex=regex))))

    for number in range(NUM_WORKERS):
        ask(str(number))
        wait_until(lambda number=number: len(begun) > number)
    yield SimpleNamespace(
        ask=ask, go=go.set, begun=begun, num_waiting=lambda: sum(map(len, list(intake._grammars._queued.values())))
    )
    go.set()
    intake.close()


def test_a_full_queue_refuses_a_new_guide_until_it_drains(stalled):
    waiting = [stalled.ask(regex) for regex in "aba"]
    wait_until(lambda: stalled.num_waiting() == 3)
    refusal = stalled.ask("c").exception(30)
    assert refusal.retryable and "2 guides are waiting" in str(refusal)
    stalled.go()
    assert all("reached a worker" in str(each.exception(30)) for each in waiting)
    assert "reached a worker" in str(stalled.ask("c").exception(30))


def test_a_guide_is_skipped_only_if_no_one_awaits_it(stalled):
    alone, first, second = (stalled.ask(regex) for regex in "abb")
    wait_until(lambda: stalled.num_waiting() == 3)
    assert alone.cancel() and first.cancel()
    stalled.go()
    assert "reached a worker" in str(second.exception(30))
    wait_until(lambda: not stalled.num_waiting())
    assert "reached a worker" in str(stalled.ask("a").exception(30))
    assert len(stalled.begun) == NUM_WORKERS + 2
