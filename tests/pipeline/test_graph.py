"""Fan-out, fan-in, skipping, and how requests end, on one graph:

left -> a -> join -> squares
    \\-> b -/
right ----/
"""

import random

import numpy as np
import pytest

from omni import Guide, RequestError, ServerError, Steer
from omni.pipeline import Pipeline
from omni.pipeline.config import StageConfig
from omni.pipeline.serving.graph import Graph
from omni.pipeline.stage import RequestOptions
from tests.media.files import chat, part
from tests.pipeline.support import stage
from tests.servers import wait_until, wait_until_idle

CHAIN = ["left", "a", "join"]
FORK = ["left", "a", "b"]
ENDLESS = 10**9


@pytest.fixture(scope="module")
def graph():
    stages = [
        stage("join", "Relay", after=["a", "b", "right"]),  # out of order on purpose
        stage("squares", "Squares"),
        stage("left", "Count", after=[]),
        stage("a", "Relay"),
        stage("b", "Relay", after=["left"]),
        stage("right", "Count", after=[]),
    ]
    with Pipeline(stages, stream_window_mb=0.01) as pipeline:
        yield pipeline


@pytest.fixture(autouse=True)
def nothing_is_left(graph):
    yield
    wait_until_idle(graph)


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log").touch()
    return path


def test_stage_with_two_readers_runs_once_and_each_gets_every_chunk(graph, log):
    chunks = list(graph.stream("x", max_tokens=100, stages=FORK, metadata={"log": str(log)}))
    for name in "ab":
        assert [chunk.data["left"][0] for chunk in chunks if chunk.stage == name and chunk.data] == list(range(100))
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert chunks[0].metadata == {"log": str(log)}
    assert log.read_text() == "left ran\n"


def test_fan_in_outlives_its_first_source(graph):
    slow = {"right": {"delay": 0.02}}
    result = graph.generate("x", max_tokens=5, stages=[*FORK, "right", "join"], stage_options=slow)
    assert sorted(result.data["left"]) == sorted([*range(5)] * 2)
    assert result.data["right"].tolist() == list(range(5))
    assert (result.stage, result.finish_reason) == ("join", "stop")


def test_readers_of_a_skipped_stage_read_its_source(graph):
    skipped = {"a": {"skip": True, "does": "raise"}}
    assert graph.generate("x", max_tokens=4, stages=CHAIN, stage_options=skipped).data["left"].tolist() == [0, 1, 2, 3]


def test_waiting_request_holds_up_no_other_in_a_batching_stage(graph):
    stages = ["left", "squares"]
    with graph.stream("x", stages=stages, stage_options={"left": {"delay": 1000}}):
        results = list(graph.map(["x"] * 16, max_tokens=20, stages=stages))
    assert all(result.data["square"].tolist() == [number**2 for number in range(20)] for result in results)
    assert max(result.data["batch_size"].max() for result in results) > 1


@pytest.mark.parametrize("reason", ["content_filter", "stop"])
def test_finish_reason_ends_the_request_and_cancels_the_stages_above(graph, log, reason):
    result = graph.generate(
        "x", max_tokens=ENDLESS, stages=CHAIN, stage_options={"a": {"does": reason}}, metadata={"log": str(log)}
    )
    assert (result.data["left"].tolist(), result.finish_reason) == ([0, 1], reason)
    wait_until(lambda: log.read_text() == "left ran\nleft cancelled\n")


def test_own_reason_on_one_branch_ends_the_other(graph):
    options = {"a": {"does": "content_filter"}}
    assert graph.generate("x", max_tokens=ENDLESS, stages=FORK, stage_options=options).finish_reason == "content_filter"


def test_branch_that_returns_early_leaves_the_other_whole(graph):
    result = graph.generate("x", max_tokens=200, stages=FORK, stage_options={"a": {"does": "return", "at": 0}})
    assert (result.data["left"].tolist(), result.finish_reason) == (list(range(200)), "stop")


@pytest.mark.parametrize("where", ["a", "join"])
@pytest.mark.parametrize(
    ("does", "kind", "words"),
    [
        ("raise", ServerError, "KeyError: 'oops'"),
        ("refuse", RequestError, "not this one"),
        ("not_a_chunk", ServerError, "yielded a str"),
        ("bad_text", ServerError, "Expected `str`"),
        ("bad_array", ServerError, "can't be sent"),
    ],
)
def test_fault_names_its_stage_and_spares_other_requests(graph, where, does, kind, words):
    bad = {"prompt": "x", "max_tokens": ENDLESS, "stage_options": {where: {"does": does}}}
    before, error, after = graph.map(["x", bad, "x"], return_exceptions=True, max_tokens=50, stages=CHAIN)
    assert type(error) is kind
    assert str(error).startswith(f"stage {where!r}: ")
    assert words in str(error)
    assert before.data["left"].tolist() == after.data["left"].tolist() == list(range(50))


def test_abort_cancels_every_stage_though_the_windows_are_full(graph, log):
    with graph.stream("x", max_tokens=ENDLESS, stages=CHAIN, metadata={"log": str(log)}) as stream:
        wait_until(lambda: graph.stats().buffered_bytes > 4 * 10_000)
        stream.abort()
        chunks = list(stream)
    assert chunks[-1].finish_reason == "abort"
    assert np.concatenate([chunk.data["left"] for chunk in chunks[:-1]]).tolist() == list(range(len(chunks) - 1))
    wait_until(lambda: {f"{name} cancelled" for name in CHAIN} <= set(log.read_text().splitlines()))


def test_requests_ended_at_random_moments_leave_nothing_behind(graph):
    chance = random.Random(0)
    for _ in range(100):
        fault = {"does": chance.choice([None, "content_filter", "refuse", "return"]), "at": chance.randrange(3)}
        options = {chance.choice(["a", "b", "join"]): fault}
        with graph.stream("x", max_tokens=chance.choice([0, 3, ENDLESS]), stage_options=options) as stream:
            try:
                for _ in range(chance.randrange(8)):
                    next(stream, None)
            except RequestError as error:
                assert "not this one" in str(error)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": ["lefty"]}, "did you mean 'left'"),
        ({"stages": []}, "none of the stages"),
        ({"stage_options": {"nope": {}}}, "stage_options has the unknown name 'nope'"),
        ({"stages": CHAIN, "stage_options": {"b": {"at": 1}}}, "options for 'b', which this request skips"),
        ({"capture": {"layers": [1]}}, "capture needs a Generate"),
        ({"steer": [Steer(1, np.ones(4))]}, "steer needs a Generate"),
        ({"guide": Guide(choice=["a"])}, "guide needs a Generate"),
        ({"modalities": ["smell"]}, "'smell'"),
        ({"modalities": ["text", "audio"]}, "no stage speaks"),
        ({"speaker": "ethan"}, "no stage speaks"),
    ],
)
def test_request_that_fits_no_route_is_refused(graph, options, words):
    with pytest.raises(RequestError, match=words):
        graph.generate("x", **options)


def test_what_needs_a_model_is_refused(graph):
    with pytest.raises(RequestError, match="no tokenizer"):
        graph.tokenize("x")
    with pytest.raises(RequestError, match="can't be watched"):
        graph.watch(None, lossless=True)


@pytest.fixture
def guarded():
    return Graph(
        [
            StageConfig(name="ears", type="omni.pipeline.Transcribe"),
            StageConfig(name="draft", type="omni.pipeline.Generate", after=["ears"]),
            StageConfig(name="thinker", type="omni.pipeline.Generate", after=["draft"]),
            StageConfig(name="relay", type="tests.pipeline.stages.Relay", after=["thinker"]),
            StageConfig(name="guard", type="examples.probe_guard.ProbeGuard", after=["relay"]),
        ]
    )


def test_required_stage_joins_unless_all_that_runs_only_makes_a_prompt(guarded):
    def plan(*stages):
        return list(guarded.places("id", chat(part("audio", b"")), RequestOptions(stages=list(stages))))

    assert plan("ears") == ["ears"]
    for name in ("draft", "thinker", "relay"):
        assert plan("ears", name) == ["ears", name, "guard"]


def test_options_for_a_stage_that_does_not_want_the_request_are_refused(guarded):
    with pytest.raises(RequestError, match="options for 'ears'"):
        guarded.places("id", "no sound", RequestOptions(stage_options={"ears": {"language": "en"}}))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": ["thinker"] * 1025}, "1025 names, and the limit is 1024"),
        ({"stages": ["thinker" * 100_000]}, "unknown name"),
        ({"speaker": "x" * 100_000}, "no stage speaks"),
    ],
)
def test_oversized_names_are_refused_briefly(guarded, options, words):
    with pytest.raises(RequestError, match=words) as refusal:
        guarded.places("id", "hi", RequestOptions(options))
    assert len(str(refusal.value)) < 200


@pytest.mark.parametrize(
    ("messages", "words"),
    [(chat("hi") * 2049, "2049 messages"), (chat(*["hi"] * 30_000), "more than 65536 JSON values")],
    ids=["messages", "parts"],
)
def test_huge_chat_is_refused_before_any_stage_walks_it(graph, messages, words):
    with pytest.raises(RequestError, match=f"^the chat.*{words}"):
        graph.generate(messages)
