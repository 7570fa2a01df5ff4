"""What a required stage keeps from callers."""

import numpy as np
import pytest

from omni import Capture, Engine, Guide, RequestError, ServerError, Steer, load_states, programs
from omni.cli import main
from omni.pipeline import Pipeline
from omni.pipeline.config import read_stages
from omni.pipeline.serving.graph import Graph
from omni.pipeline.stage import RequestOptions
from tests.gradients.support import asking
from tests.http.support import CHAT, array_object, gateway_for
from tests.pipeline.support import stage

VECTOR = np.ones(32, np.float32)
STEER = [Steer(1, VECTOR)]


@pytest.fixture(scope="module")
def plain():
    with Engine(backend="fake") as engine:
        yield engine


@pytest.fixture(scope="module")
def guarded(plain):
    evidence = {"capture": {"layers": [2]}, "logprobs": 3, "prompt_logprobs": 3}
    thinker = stage("thinker", "Generate", address=plain.address, max_tokens=4, **evidence)
    with Pipeline([thinker, stage("guard", "Guard") | {"allow": ["logprobs", "capture"]}]) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def censored(tiny):
    guard = stage("guard", "Censor") | {"allow": ["capture"]}
    with Pipeline([stage("thinker", "Generate", address=tiny.address), guard]) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def http(guarded):
    with gateway_for(guarded) as http:
        yield http


@pytest.mark.parametrize("through_stage_options", [False, True])
@pytest.mark.parametrize(
    ("name", "value"), [("steer", STEER), ("steer", []), ("prompt_embeds", VECTOR[None]), ("prompt_logprobs", 0)]
)
def test_option_that_changes_what_the_guard_sees_is_refused(guarded, name, value, through_stage_options):
    options = {"stage_options": {"thinker": {name: value}}} if through_stage_options else {name: value}
    with pytest.raises(RequestError, match=rf"required stage 'guard'.*`allow: \[{name}\]`"):
        guarded.generate(None if name == "prompt_embeds" else "hi", stages=["thinker"], **options)


def test_only_a_program_that_is_seen_to_read_passes_a_guard(guarded):
    reading = programs.attention_probe(1, VECTOR, VECTOR)
    assert guarded.generate("hi", program=reading, capture=Capture("score")).hidden["score"].shape[1] == 1
    for options in (
        {"program": programs.cap(1, VECTOR, 0)},
        {"program": "a"},
        {"stage_options": {"thinker": {"program": "a"}}},
    ):
        with pytest.raises(RequestError, match=r"required stage 'guard'.*`allow: \[steer\]`"):
            guarded.generate("hi", **options)
    graph = Graph(read_stages([stage("thinker", "Generate", program="evidence"), stage("guard", "Guard")]))
    for replace in (
        lambda: graph.guards.check(RequestOptions(program=reading)),
        lambda: graph.guards.check_load("evidence"),
    ):
        with pytest.raises(RequestError, match="the config's"):
            replace()


def test_http_caller_cannot_steer_past_the_guard(http):
    body = {"messages": CHAT, "steer": [{"layer": 1, "vector": array_object(VECTOR)}]}
    assert "allow: [steer]" in http.refusal("/v1/chat/completions", body)


def test_option_is_taken_once_every_guard_allows_it():
    def plan(*allowed, **options):
        guards = [stage(f"guard{number}", "Guard") | {"allow": each} for number, each in enumerate(allowed)]
        graph = Graph(read_stages([stage("thinker", "Generate"), *guards]))
        return list(graph.places("id", "hi", RequestOptions(options)))

    assert plan(steer=STEER) == ["thinker"]
    assert plan(["steer"], steer=STEER) == ["thinker", "guard0"]
    for name, value in {"logprobs": 1, "logprob_token_ids": [7], "capture": Capture(1), "lora": "mine"}.items():
        assert plan([name], **{name: value}) == ["thinker", "guard0"]
        with pytest.raises(RequestError, match=rf"`allow: \[{name}\]`"):
            plan(["steer"], **{name: value})
    with pytest.raises(RequestError, match="'guard1'"):
        plan(["steer"], ["prompt_embeds"], steer=STEER)


def test_gradients_cannot_hold_back_the_states_that_a_guard_reads():
    def check(evidence, *allowed, **options):
        stages = [stage("thinker", "Generate", capture=evidence), stage("guard", "Guard") | {"allow": list(allowed)}]
        Graph(read_stages(stages)).guards.check(RequestOptions(options))

    for options in asking(1), {"stage_options": {"thinker": {"capture": {"layers": 1, "gradient_of": "metric"}}}}:
        with pytest.raises(RequestError, match=r"gradient_of.*required stage 'guard'.*`allow: \[steer\]`"):
            check({"layers": [2]}, "capture", **options)
        check({"layers": [2]}, "capture", "steer", **options)
        check({"layers": [2], "gradient_of": "metric"}, "capture", **options)
        check(None, "capture", **options)


def test_the_adapter_that_the_config_names_cannot_be_replaced():
    guards = Graph(read_stages([stage("thinker", "Generate", lora="own"), stage("guard", "Guard")])).guards
    guards.check_load("another")
    with pytest.raises(RequestError, match=r"allow: \[lora\]"):
        guards.check_load("own")


def test_the_autoencoder_that_a_guard_reads_through_cannot_be_replaced():
    thinker = stage("thinker", "Generate", capture={"layers": [2], "features": "own"})
    guards = Graph(read_stages([thinker, stage("guard", "Guard")])).guards
    guards.check_load("another")
    with pytest.raises(RequestError, match=r"allow: \[capture\]"):
        guards.check_load("own")


def test_an_error_quotes_nothing_that_a_guard_has_not_let_out(tiny, censored):
    cut_short = {"guide": Guide(choice=["a secret, and more"]), "stop": ","}
    with pytest.raises(ServerError, match="a secret"):
        tiny.generate("hi", **cut_short)
    with pytest.raises(ServerError, match=r"stage 'thinker'.*log") as failure:
        censored.generate("hi", **cut_short)
    assert "secret" not in str(failure.value)
    with pytest.raises(RequestError, match="temperature is -1"):
        censored.generate("hi", temperature=-1)


def test_a_harvest_fails_a_row_that_a_guard_stops_before_its_first_chunk(censored, tmp_path):
    (tmp_path / "in.txt").write_text("one\n#\n")
    flags = ["--out", str(tmp_path / "out"), "--layers", "1", "--connect", censored.address]
    with pytest.raises(SystemExit):
        main(["harvest", str(tmp_path / "in.txt"), *flags])
    assert load_states(tmp_path / "out").failures == {1: "a monitor stopped it (content_filter)"}


def test_plain_chat_carries_none_of_the_guards_states(http):
    assert "hidden_states" not in http.post("/v1/chat/completions", messages=CHAT)["choices"][0]
    *events, _ = http.post("/v1/chat/completions", messages=CHAT, stream=True)
    assert events and not any("hidden_states" in event["choices"][0] for event in events)


def test_guard_reads_states_and_logprobs_that_the_caller_never_gets(guarded, plain):
    result = guarded.generate("hi")
    assert result.data["shown"].sum(axis=0).tolist() == [5, 4, 2]
    assert (result.hidden, result.positions.tolist(), result.logprobs, result.prompt_logprobs) == ({}, [], [], [])
    assert result.text == plain.generate("hi", max_tokens=4).text


@pytest.mark.parametrize("through_stage_options", [False, True])
@pytest.mark.parametrize("layers", [["final"], [2, 1], "all"])
def test_caller_gets_exactly_what_it_asked_for(guarded, plain, layers, through_stage_options):
    asked = {"capture": Capture(layers), "logprobs": 1}
    got = guarded.generate("hi", **({"stage_options": {"thinker": asked}} if through_stage_options else asked))
    wanted = plain.generate("hi", max_tokens=4, **asked)
    np.testing.assert_equal((got.hidden, got.positions), (wanted.hidden, wanted.positions))
    assert (got.logprobs, got.prompt_logprobs) == (wanted.logprobs, [])
