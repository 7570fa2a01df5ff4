"""A real server, with overlap on and a KV cache small enough to preempt."""

import gc
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest

from omni import Capture, Guide, RequestError, ServerError, Steer
from omni.guided.pool import NUM_WORKERS
from omni.server.intake import Accepted
from tests.forking import spawning
from tests.servers import map_until_preempted, serve_in_thread, wait_until, wait_until_idle
from tests.tiny_models import EOS_TOKEN_ID, assert_rows_match

SCHEMA = {
    "properties": {"name": {"type": "string", "maxLength": 8}, "tags": {"items": {"enum": ["a", "b"]}, "maxItems": 3}},
    "required": ["name", "tags"],
}
NO_THOUGHT = "<think></think>"


def slow_guide(number):
    """Merging its definitions takes 2 ** 60 steps."""
    levels = {f"d{level}": {"allOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(60)}
    return Guide(json={"$ref": "#/$defs/d0", "$defs": levels | {"d60": {"const": number}}})


def workers(server):
    children = set(psutil.Process().children()) - server.other_children
    return [worker for child in children if "omni.guided.worker" in child.cmdline() for worker in child.children()]


@pytest.fixture(scope="module")
def server(tiny_llama):
    settings = {"kv_cache_tokens": 256, "max_num_batched_tokens": 32, "max_guide_kb": 8, "guide_compile_s": 2}
    settings |= {"overlap": True, "reasoning_parser": "qwen3", "allow_watch": True}
    with spawning(), serve_in_thread(model=str(tiny_llama), device="cpu", **settings) as client:
        client.other_children = set(psutil.Process().children())
        yield client
        wait_until_idle(client)
        started = workers(client)
    assert started
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))


def test_a_cached_grammar_keeps_no_prompt_alive(server):
    gc.disable()
    try:
        assert len(list(server.map([NO_THOUGHT] * 8, guide=Guide(regex="[n-z]{3}")))) == 8
        wait_until(lambda: not any(type(each) is Accepted for each in gc.get_objects()), seconds=5)
    finally:
        gc.enable()


def test_greedy_output_is_the_best_allowed_token_each_time_and_capture_is_unchanged(server, tiny_reference):
    result = server.generate(NO_THOUGHT, guide=Guide(regex="[a-m]{12}"), capture=Capture([2]), logprobs=0)
    token_ids = [*NO_THOUGHT.encode()]
    for _ in range(12):
        token_ids.append(ord("a") + int(tiny_reference.logprobs(token_ids)[-1, ord("a") : ord("n")].argmax()))
    assert result.prompt_token_ids + result.token_ids == [*token_ids, EOS_TOKEN_ID]
    assert_rows_match(result.hidden[2], tiny_reference.states(token_ids)[2])
    unmasked = tiny_reference.logprobs(token_ids)[-1, EOS_TOKEN_ID]
    assert result.logprobs[-1][EOS_TOKEN_ID] == pytest.approx(unmasked, abs=1e-3)


def test_masks_stay_with_their_requests_in_a_mixed_batch_under_preemption(server):
    guides = [Guide(json=SCHEMA), None, Guide(regex=r"\d{50}"), Guide(choice=["a.b", "c++", "(x)", "日本"])] * 3
    items = [
        {"prompt": f"request {index} {NO_THOUGHT}", "guide": guide, "seed": index, "temperature": index % 3}
        for index, guide in enumerate(guides)
    ]
    alone = [server.generate(**item, max_tokens=100) for item in items]
    preemptions = server.stats().preemptions
    together = map_until_preempted(server, items, max_tokens=100)
    assert server.stats().preemptions > preemptions
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]
    for guide, result in zip(guides, together, strict=True):
        if guide is not None and guide.json:
            jsonschema.validate(json.loads(result.text), SCHEMA)
        elif guide is not None:
            assert result.text in guide.choice if guide.choice else re.fullmatch(guide.regex, result.text)


def test_a_model_that_wants_only_whitespace_still_finishes(server):
    guide = Guide(json={"items": {"const": 1}, "maxItems": 1}, whitespace_pattern=r"\s*")
    result = server.generate(NO_THOUGHT, guide=guide, logit_bias={ord(" "): 100})
    assert result.finish_reason == "stop"
    assert " " * 32 in result.text
    assert json.loads(result.text) in ([], [1])


def test_ignore_eos_pads_a_finished_match(server):
    result = server.generate(NO_THOUGHT, guide=Guide(choice=["ab"]), ignore_eos=True, max_tokens=5)
    assert (result.text, result.token_ids, result.finish_reason) == ("ab", [*b"ab", *[EOS_TOKEN_ID] * 3], "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guide": Guide(json={"const": [1, 2]}), "stop": ","}, "stop string cut"),
        ({"guide": Guide(json={"const": [1, 2]}), "stop": "]"}, "stop string cut"),
        ({"guide": Guide(choice=["ab"]), "stop_token_ids": [ord("b")]}, "stop token cut"),
        ({"guide": Guide(choice=["ab"]), "logit_bias": {ord("b"): -math.inf}}, "breaks the guide"),
        ({"guide": Guide(grammar='root ::= "a" loop\nloop ::= loop "b"')}, "breaks the guide"),
        (
            {
                "guide": Guide(
                    json={
                        "propertyNames": {"const": "a"},
                        "additionalProperties": {"const": 1},
                        "minProperties": 2,
                        "maxProperties": 2,
                    }
                )
            },
            "doesn't fit its schema",
        ),
    ],
)
def test_output_that_does_not_fit_fails_its_request_alone(server, options, message):
    items = [{"prompt": NO_THOUGHT, **options}, {"prompt": NO_THOUGHT, "guide": Guide(regex="x{30}")}]
    failed, other = server.map(items, return_exceptions=True)
    assert isinstance(failed, ServerError)
    assert message in str(failed)
    assert other.text == "x" * 30


def test_a_stop_string_may_end_a_complete_match(server):
    result = server.generate(NO_THOUGHT, guide=Guide(regex="ab(;c)?"), stop=";", logit_bias={ord(";"): 100})
    assert (result.text, result.finish_reason) == ("ab", "stop")


def test_a_thought_is_unconstrained_and_comes_in_its_own_field(server):
    options = {"guide": Guide(choice=["yes"]), "logit_bias": {ord("m"): 100}, "max_tokens": 4}
    thinking = server.generate("<think>\n", **options)
    assert (thinking.reasoning, thinking.text, thinking.finish_reason) == ("mmmm", "", "length")
    chat = [{"role": "user", "content": "Well?"}]
    options["logit_bias"] = {ord("<"): 100}
    assert server.generate(chat, **options).token_ids == [*b"<thi"]
    assert server.generate(chat, **options, chat_template_kwargs={"enable_thinking": False}).text == "yes"


def test_the_answer_after_a_thought_is_constrained_and_validated(server, tiny_reference):
    # Steering dictates the thought, which a random model would never end.
    script = [*b"<think>hi</think>"]
    vectors = tiny_reference.model.lm_head.weight.detach().numpy()[script]
    steer = Steer("final", 100 * vectors, positions=list(range(len(script))), mode="replace")
    result = server.generate("?", guide=Guide(json=SCHEMA), steer=steer)
    assert result.reasoning == "hi"
    jsonschema.validate(json.loads(result.text), SCHEMA)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (Guide(), "exactly one"),
        (Guide(regex="a" * 9000), r"9 KB: the limit is 8 KB \(--max-guide-kb\)"),
        (Guide(json={"uniqueItems": True}), "uniqueItems"),
    ],
)
def test_a_bad_guide_is_a_refusal(server, guide, message):
    with pytest.raises(RequestError, match=message):
        server.generate("Hello", guide=guide)


def test_slow_compiles_block_nothing_else_and_lose_their_workers_at_the_deadline(server):
    cached = Guide(choice=["cached"])
    server.generate(NO_THOUGHT, guide=cached)
    before = workers(server)
    with ThreadPoolExecutor(NUM_WORKERS) as threads:
        slow = [threads.submit(server.generate, "Hello", guide=slow_guide(each)) for each in range(NUM_WORKERS)]
        wait_until(lambda: server.stats().waiting == NUM_WORKERS)
        assert server.generate("Hello", max_tokens=1).token_ids
        assert server.generate(NO_THOUGHT, guide=cached).text == "cached"
        assert not any(each.done() for each in slow)
        assert all("over 2 s to compile" in str(each.exception()) for each in slow)
    wait_until(lambda: not any(each.is_running() for each in before))
    assert server.generate(NO_THOUGHT, guide=Guide(choice=["new"])).text == "new"
