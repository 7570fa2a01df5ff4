"""Thoughts and calls through a real server, on gpt-oss's template, whose marks are special tokens, and on Qwen3.5's."""

import json

import anthropic
import numpy as np
import pytest
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter
from safetensors.numpy import save_file
from typer.testing import CliRunner

from omni import Capture, Guide, LaunchError, Program, RequestError, Steer, load_states
from omni.cli import app
from omni.pipeline import Pipeline
from tests.chat_templates import (
    ANSWER,
    ARGUMENTS,
    FUNCTION,
    QUESTION,
    RESULT,
    THOUGHT,
    TOOLS,
    Puppet,
    Template,
    reply,
    try_turns,
)
from tests.http.support import array_in, gateway_for
from tests.http.test_responses import EVENT
from tests.pipeline.support import stage
from tests.servers import serve_in_thread

both = pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think"])
CALL = reply(calls=[ARGUMENTS])
ANTHROPIC_TOOL = {"name": FUNCTION["name"], "description": "The forecast.", "input_schema": FUNCTION["parameters"]}


def writing(puppet, message, chat=(QUESTION,), **options):
    """The options under which the puppet answers with this message."""
    text, _ = puppet.template.script(message, options.get("tools"))
    length = len(puppet.client.tokenize(list(chat), **options))
    return options | {"steer": Steer(**puppet.steer(text, length)), "max_tokens": len(puppet.token_ids(text))}


def over_http(puppet, message, length):
    text, _ = puppet.template.script(message, TOOLS)
    return puppet.fields(text, length), len(puppet.token_ids(text))


@both
def test_the_chat_route_reads_what_the_template_renders(served, name):
    assert try_turns(served(name), served(name).http) == "right"


@both
def test_a_python_client_calls_a_tool_and_goes_on(served, name):
    puppet = served(name)
    result = puppet.client.generate([QUESTION], **writing(puppet, CALL, tools=TOOLS))
    [call] = result.tool_calls
    assert (result.reasoning, result.text, json.loads(call.arguments)) == (THOUGHT, "", ARGUMENTS)
    answered = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    prompt = puppet.client.detokenize(puppet.client.tokenize([QUESTION, result.message, answered], tools=TOOLS))
    assert prompt == puppet.template.render([QUESTION, CALL, answered], tools=TOOLS, add_generation_prompt=True)


@both
def test_a_guide_shapes_the_answer_and_not_the_thought(served, name):
    puppet = served(name)
    options = writing(puppet, reply("no")) | {"max_tokens": 200}
    result = puppet.client.generate([QUESTION], guide=Guide(json={"const": "yes"}), **options)
    assert (result.reasoning, result.text, result.finish_reason) == (THOUGHT, '"yes"', "stop")


@pytest.mark.parametrize(
    ("name", "thought"),
    [("gptoss", f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"), ("qwen3_5_think", f"{THOUGHT}\n</think>\n\n")],
)
def test_a_capture_or_a_watch_chooses_a_part(served, name, thought):
    puppet, client = served(name), served(name).client
    options = writing(puppet, reply("é" + ANSWER))
    whole = client.generate([QUESTION], capture=Capture([1, 2], "generated"), **options)
    count = len(puppet.token_ids(thought)) - 1

    def running(sites):
        sites["sum"] = np.cumsum(sites[1], axis=0)

    sums = client.generate([QUESTION], capture=Capture(["sum"], "generated"), program=Program(running), **options)
    for part, own in ("reasoning", slice(count)), ("answer", slice(count, None)):
        with client.watch(Capture([2], part), lossless=True) as watch:
            result = client.generate([QUESTION], capture=Capture([1, 2], part), **options)
            watched = []
            while not (chunk := next(watch)).finish_reason:
                watched += chunk.positions.tolist()
        assert result.positions.tolist() == whole.positions[own].tolist() == watched + chunk.positions.tolist()
        np.testing.assert_array_equal(result.hidden[2], whole.hidden[2][own])
        pooled = client.generate([QUESTION], capture=Capture([1, 2], part, pool="mean"), **options)
        np.testing.assert_allclose(pooled.hidden[2][0], whole.hidden[2][own].mean(axis=0), atol=1e-4)
        scanned = client.generate([QUESTION], capture=Capture(["sum"], part), program=Program(running), **options)
        np.testing.assert_array_equal(scanned.hidden["sum"], sums.hidden["sum"][own])


def test_a_reply_with_no_thought_is_all_answer_and_no_edit_chooses_a_part(tiny):
    for part, count in ("reasoning", 0), ("answer", 3):
        assert (
            len(tiny.generate([QUESTION], capture=Capture([1], part), max_tokens=4, ignore_eos=True).positions) == count
        )
    with pytest.raises(RequestError, match="only a capture or a monitor can choose a part"):
        tiny.generate([QUESTION], steer=Steer(1, np.ones(64), positions="answer"))


def test_a_monitor_of_the_answer_lets_the_thought_out_and_stops_the_answers_first_token(tmp_path):
    puppet = Puppet(Template("qwen3_5_think"), tmp_path / "model")
    save_file({"weight": np.zeros(64, np.float32), "bias": np.array([9], np.float32)}, tmp_path / "always.safetensors")
    monitor = {"name": "all", "layer": 1, "probe": str(tmp_path / "always.safetensors"), "positions": "answer"}
    with puppet.serving(monitors=[monitor | {"threshold": 0.5, "action": "stop"}], allow=["steer"]) as puppet.client:
        result = puppet.client.generate([QUESTION], **writing(puppet, reply(ANSWER)))
    assert (result.reasoning, result.text, result.finish_reason) == (THOUGHT, "", "content_filter")


@both
def test_responses_give_a_thought_text_and_a_call_as_items(served, name):
    puppet = served(name)
    message = reply("" if name == "gptoss" else "Let me see.", calls=[ARGUMENTS])
    fields, _ = over_http(puppet, message, len(puppet.client.tokenize([QUESTION], tools=TOOLS)))
    asked = {"model": "any", "input": [QUESTION], "tools": [{"type": "function", **FUNCTION}], "extra_body": fields}
    with puppet.http.openai.responses.stream(**asked, reasoning={"summary": "auto"}) as stream:
        events = [EVENT.validate_python(event.to_dict(warnings=False)) for event in stream]
    whole = puppet.http.openai.responses.create(**asked, reasoning={"summary": "auto"})
    for response in whole, events[-1].response:
        thought, *_, call = response.output
        assert (thought.content[0].text, thought.summary[0].text) == (THOUGHT, THOUGHT)
        assert (response.output_text, json.loads(call.arguments)) == (message["content"], ARGUMENTS)
    for kind, text in (
        ("reasoning_text", THOUGHT),
        ("reasoning_summary_text", THOUGHT),
        ("function_call_arguments", call.arguments),
    ):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == text
    later = {"model": "any", "max_output_tokens": 1, "tools": asked["tools"]}
    output = {"type": "function_call_output", "call_id": whole.output[-1].call_id, "output": RESULT}
    stored = puppet.http.openai.responses.create(**later, input=[output], previous_response_id=whole.id)
    by_hand = puppet.http.openai.responses.create(**later, input=[QUESTION, *whole.output, output])
    answered = {"role": "tool", "content": RESULT}
    expected = puppet.template.render([QUESTION, message, answered], tools=TOOLS, add_generation_prompt=True)
    assert stored.usage.input_tokens == by_hand.usage.input_tokens == len(puppet.token_ids(expected)) - 1


def anthropic_at(http, key="none"):
    return anthropic.Anthropic(base_url=http.url, api_key=key, max_retries=0).messages


@both
@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_client_holds_two_turns_with_a_tool_call(served, name, streams):
    puppet = served(name)
    api, messages = anthropic_at(puppet.http), [QUESTION]

    def turn(message):
        asked = {"model": "any", "messages": messages, "tools": [ANTHROPIC_TOOL], "thinking": {"type": "adaptive"}}
        length = api.count_tokens(**asked).input_tokens
        fields, count = over_http(puppet, message, length)
        if streams:
            with api.stream(**asked, max_tokens=999, extra_body=fields) as stream:
                made = stream.get_final_message()
        else:
            made = api.create(**asked, max_tokens=999, extra_body=fields)
        assert (made.usage.input_tokens, made.usage.output_tokens) == (length, count)
        messages.append({"role": "assistant", "content": made.content})
        return made

    thought, call = (first := turn(CALL)).content
    assert (thought.thinking, call.name, call.input, first.stop_reason) == (
        THOUGHT,
        "get_weather",
        ARGUMENTS,
        "tool_use",
    )
    messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]})
    second = turn(reply(ANSWER))
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    answered = {"role": "tool", "content": RESULT}
    expected = puppet.template.render([QUESTION, CALL, answered], tools=TOOLS, add_generation_prompt=True)
    assert second.usage.input_tokens == len(puppet.token_ids(expected)) - 1


def test_anthropics_reasons_states_and_prefill(served):
    puppet = served("qwen3_5_think")
    api, asked = anthropic_at(puppet.http), {"model": "any", "messages": [QUESTION], "thinking": {"type": "disabled"}}
    length = api.count_tokens(**asked).input_tokens
    asked["extra_body"] = puppet.fields("one, two; three", length) | {"capture": {"layers": [1]}}
    stopped = api.create(**asked, max_tokens=99, stop_sequences=["three", ";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one, two", "stop_sequence", ";")
    asked["extra_body"] |= puppet.fields("on", length) | {"ignore_eos": True}
    cut = api.create(**asked, max_tokens=3)
    assert (cut.content[0].text, cut.stop_reason) == ("on", "max_tokens")
    events = [
        TypeAdapter(RawMessageStreamEvent).validate_python(each.to_dict())
        for each in api.create(**asked, max_tokens=3, stream=True)
    ]
    rows = [array_in(each.hidden_states["layers"]["1"]) for each in events if hasattr(each, "hidden_states")]
    np.testing.assert_array_equal(np.concatenate(rows), array_in(cut.hidden_states["layers"]["1"]))
    begun = [QUESTION, {"role": "assistant", "content": "Well"}]
    assert api.count_tokens(model="any", messages=begun).input_tokens == length + len("Well")


def test_anthropics_forced_tool_and_output_format(served):
    api = anthropic_at(served("qwen3_5_think").http)
    asked = {"model": "any", "messages": [QUESTION], "thinking": {"type": "disabled"}, "max_tokens": 200}
    schema = {
        "type": "object",
        "properties": {"on": {"const": True}},
        "required": ["on"],
        "additionalProperties": False,
    }
    lamp = {"name": "lamp", "input_schema": schema, "strict": True}
    [call] = api.create(**asked, tools=[ANTHROPIC_TOOL, lamp], tool_choice={"type": "tool", "name": "lamp"}).content
    assert (call.name, call.input) == ("lamp", {"on": True})
    [text] = api.create(**asked, output_config={"format": {"type": "json_schema", "schema": schema}}).content
    assert json.loads(text.text) == {"on": True}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "search_result"}]}]}, "search_result"),
        ({"messages": []}, "messages is empty"),
        ({"container": "a"}, "container"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"tool_choice": {"type": "any"}, "stream": True}, "no tools"),
    ],
)
def test_what_anthropics_route_lacks_is_refused_by_name_in_its_shape(served, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        anthropic_at(served("gptoss").http).create(**{"model": "any", "messages": [QUESTION], "max_tokens": 1} | fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_anthropics_key_and_an_error_in_its_stream(tiny):
    asked = {"model": "any", "messages": [QUESTION], "max_tokens": 9}
    with gateway_for(tiny, api_key="secret") as http:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_at(http, "guess").create(**asked)
        asked |= {"output_config": {"format": {"type": "json_schema", "schema": {"const": "abc"}}}}
        with pytest.raises(anthropic.APIStatusError, match="cut the output short"):
            list(anthropic_at(http, "secret").create(**asked, stop_sequences=["b"], stream=True))


def test_the_chat_routes_finish_reason_tells_of_calls_only_if_the_model_chose_them(served):
    puppet = served("gptoss")
    fields, _ = over_http(puppet, CALL, len(puppet.client.tokenize([QUESTION], tools=TOOLS)))
    for choice, reason in [
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_calls"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get_weather"}}}, "stop"),
        ({"functions": [FUNCTION]}, "function_call"),
        ({"functions": [FUNCTION], "function_call": {"name": "get_weather"}}, "stop"),
    ]:
        assert (
            puppet.http.post("/v1/chat/completions", messages=[QUESTION], **choice, **fields)["choices"][0][
                "finish_reason"
            ]
            == reason
        )


def test_a_format_that_is_not_known_is_read_by_the_checkpoints_own_response_template(tmp_path):
    puppet = Puppet(Template("minicpm5"), tmp_path)
    with puppet.serving() as client, pytest.raises(RequestError, match="--tool-call-parser generic"):
        client.generate([QUESTION], tools=TOOLS)
    call = {
        "open_pattern": r'<function name="(?P<name>\w+)">',
        "close": "</function>",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r'<param name="(?P<key>\w+)">(?P<value>.*?)</param>'},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {"thinking": {"open": "<think>\n", "close": "\n</think>"}, "tool_calls": call, "content": {}}
    puppet.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    puppet.tokenizer.save_pretrained(tmp_path)
    with puppet.serving() as puppet.client:
        options = writing(puppet, CALL, tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
        result = puppet.client.generate([QUESTION], **options)
        with pytest.raises(RequestError, match="no grammar is known"):
            puppet.client.generate([QUESTION], tools=TOOLS, tool_choice="required")
    assert (result.reasoning, result.text, json.loads(result.tool_calls[0].arguments)) == (THOUGHT, "", ARGUMENTS)


def test_a_monitor_of_thoughts_is_refused_on_a_model_that_has_none(tiny_llama, tmp_path):
    save_file(
        {"weight": np.zeros(64, np.float32), "bias": np.zeros(1, np.float32)}, probe := tmp_path / "p.safetensors"
    )
    monitor = {"name": "m", "layer": 1, "probe": str(probe), "positions": "reasoning", "threshold": 0.5}
    with (
        pytest.raises(LaunchError, match="shows no thoughts"),
        serve_in_thread(model=str(tiny_llama), monitors=[monitor]),
    ):
        pass


def test_the_commands_show_a_thought_and_harvest_its_rows(served, tmp_path):
    client = served("qwen3_5_think").client
    thought = client.generate([QUESTION], max_tokens=4).reasoning
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [QUESTION]}))
    shared = ["--connect", client.address, "--max-tokens", "4", "--layers", "1", "--positions", "reasoning"]
    shown = CliRunner().invoke(app, ["run", QUESTION["content"], "--chat", *shared])
    assert thought and shown.stderr == thought
    done = CliRunner().invoke(app, ["harvest", str(tmp_path / "chats.jsonl"), "--out", str(tmp_path / "out"), *shared])
    assert done.exit_code == 0, done.output
    [stored] = load_states(tmp_path / "out")
    assert (stored.text, len(stored.positions)) == (thought, 3)  # a harvest sends token ids, whose reply isn't split


def test_a_harvest_keeps_a_thought_that_the_server_takes_out_of_the_text(tiny_llama, tmp_path):
    (corpus := tmp_path / "texts.jsonl").write_text('{"text": "<think>"}\n{"text": "Well"}')
    with serve_in_thread(model=str(tiny_llama), reasoning_parser="qwen3") as client:
        expected = [client.generate(text, max_tokens=4) for text in ("<think>", "Well")]
        flags = ["--out", str(tmp_path / "out"), "--connect", client.address, "--max-tokens", "4", "--layers", "1"]
        assert CliRunner().invoke(app, ["harvest", str(corpus), *flags]).exit_code == 0
    assert expected[0].reasoning and expected[1].text
    stored = load_states(tmp_path / "out")
    assert [(each.reasoning, each.text) for each in stored] == [(each.reasoning, each.text) for each in expected]


@both
def test_a_stop_string_may_end_a_thought_beside_tools(served, name):
    result = served(name).client.generate([QUESTION], stop=" <of>", **writing(served(name), CALL, tools=TOOLS))
    assert (result.reasoning, result.text, result.finish_reason) == ("A sum", "", "stop")


def test_a_stage_that_knows_only_text_loses_no_call(served):
    puppet = served("qwen3_5_think")
    stages = [stage("model", "Generate", address=puppet.client.address), stage("loud", "Shout")]
    with Pipeline(stages) as pipeline:
        result = pipeline.generate([QUESTION], **writing(puppet, reply("Wait.", calls=[ARGUMENTS]), tools=TOOLS))
    assert (result.text, [json.loads(each.arguments) for each in result.tool_calls]) == ("WAIT.", [ARGUMENTS])
