"""Histories, OpenAI's chat fields and the limits on a chat's size, under templates with strict rules."""

import re
from contextlib import ExitStack
from functools import cache
from typing import get_type_hints

import pytest
from openai.types.chat import ChatCompletionMessage
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from omni import PromptTooLongError, RequestError
from omni.server.prompts import PromptEncoder
from tests.chat.support import Templated
from tests.http import templates
from tests.http.support import CHAT, gateway_for
from tests.servers import serve_in_thread

CHATS = "/v1/chat/completions"
FUNCTION = {"name": "look", "parameters": {"type": "object", "properties": {"city": {"enum": ["Paris"]}}}}
TOOL = {"type": "function", "function": FUNCTION}


def user(text):
    return {"role": "user", "content": text}


def call(number, city):
    function = {"name": "look", "arguments": f'{{"city": "{city}"}}'}
    return {"id": f"call_{number:024}", "type": "function", "function": function}


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call_{number:024}", "content": text}


def reply(**fields):
    return ChatCompletionMessage.construct(**{"role": "assistant", "content": None} | fields).model_dump()


@pytest.fixture(scope="module")
def served():
    """The client and the gateway of a fake server that has the named template."""

    @cache
    def client_for(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("omni.backends.fake.CharacterTokenizer", lambda: Templated(getattr(templates, name)))
            return servers.enter_context(serve_in_thread(backend="fake", max_model_len=4096))

    @cache
    def http_for(name):
        return servers.enter_context(gateway_for(client_for(name)))

    with ExitStack() as servers:
        http_for.client = client_for
        yield http_for


def prompt_of(http, messages, **fields):
    answer = http.openai.chat.completions.create(
        model="any", messages=messages, max_tokens=1, extra_body={"return_token_ids": True}, **fields
    )
    return "".join(map(chr, answer.prompt_token_ids))


TWO_CALLS = reply(tool_calls=[call(1, "Paris"), call(2, "Rome")])
# What follows a first question, and the words that the prompt must then have.
HISTORIES = {
    "no calls": ([reply(content="Hi", tool_calls=[]), user("more")], "Hi more"),
    "audio": ([reply(audio={"id": "a", "data": "AA==", "expires_at": 0, "transcript": "Hi"}), user("more")], "Hi more"),
    "only a thought": ([reply(content="", reasoning="Hm", reasoning_content="Hm"), user("more")], "more"),
    "a refusal": ([reply(refusal="No"), user("more")], "No more"),
    "a refusal part": (
        [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, user("more")],
        "No more",
    ),
    "two calls": ([TWO_CALLS, result(2, "sun"), result(1, "hail")], "Paris Rome sun hail"),
    "calls and an answer": ([TWO_CALLS, result(1, "hail"), result(2, "sun"), reply(content="Hi"), user("more")], "Hi"),
    "a question after a result": ([reply(tool_calls=[call(1, "Paris")]), result(1, "hail"), user("more")], "hail more"),
    "a call with no result": ([TWO_CALLS, user("more")], "Paris Rome more"),
    "the older form of call": (
        [reply(function_call=call(1, "Paris")["function"]), {"role": "function", "name": "look", "content": "hail"}],
        "Paris hail",
    ),
    "two replies": ([reply(content="Hi"), reply(content="there"), user("more")], "Hi there more"),
    "later instructions": (
        [reply(content="Hi"), {"role": "developer", "content": "Shout"}, user("more")],
        "Shout more",
    ),
}
STRICT_TEMPLATES = ["HERMES", "MISTRAL", "LLAMA_3", "GEMMA_2"]


@pytest.mark.parametrize("template", STRICT_TEMPLATES)
@pytest.mark.parametrize(("history", "words"), HISTORIES.values(), ids=HISTORIES)
def test_a_history_reaches_the_model_under_any_template(served, template, history, words):
    prompt = prompt_of(served(template), [{"role": "system", "content": "Brief"}, *CHAT, *history])
    assert [word for word in ["Brief", "Hello", *words.split()] if word not in prompt] == []


def test_a_call_of_ours_is_taken_back_wherever_max_tokens_cuts_it(tiny_http, served):
    function = FUNCTION | {"parameters": FUNCTION["parameters"] | {"required": ["city"]}}
    asked = {"model": "any", "messages": CHAT, "tools": [TOOL | {"function": function}], "tool_choice": TOOL}
    replies = [tiny_http.openai.chat.completions.create(**asked, max_tokens=count, seed=0) for count in (9, 42, 47, 55)]
    messages = [each.choices[0].message for each in replies]
    assert {each.choices[0].finish_reason for each in replies} == {"length"}
    assert not messages[0].tool_calls and not messages[-1].tool_calls[0].function.arguments.endswith("}")
    for template in STRICT_TEMPLATES:
        for message in messages:
            prompt = prompt_of(served(template), [*CHAT, message, user("go on")])
            assert "go on" in prompt and ("look" if message.tool_calls else message.content) in prompt


def test_each_result_stays_with_its_call(served):
    chat = [*CHAT, TWO_CALLS, result(2, "sun"), result(1, "hail")]
    assert re.findall("Paris|Rome|sun|hail", prompt_of(served("LLAMA_3"), chat)) == ["Paris", "hail", "Rome", "sun"]
    paris, rome, sun, hail = re.findall(r"\[ID\](\w{9})", prompt_of(served("MISTRAL"), chat))
    assert (paris, rome) == (hail, sun) and paris != rome


def test_tools_are_listed_to_a_model_with_no_system_role(served):
    tokens = served("GEMMA_2").post("/tokenize", messages=CHAT, tools=[TOOL])["tokens"]
    assert re.fullmatch("<user>You can call .*look.*\n\nHello<assistant>", "".join(map(chr, tokens)), re.DOTALL)


@pytest.mark.parametrize("template", STRICT_TEMPLATES)
def test_a_chat_that_the_template_takes_is_rendered_as_transformers_does(served, template):
    chat = [*CHAT, {"role": "assistant", "content": "Hi"}, user("more")]
    if template != "GEMMA_2":
        calls = [{"id": "abcdefghi", "function": {"name": "look", "arguments": {}}}]
        chat = [
            {"role": "system", "content": "Brief"},
            *chat,
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]
        chat.append({"role": "tool", "tool_call_id": "abcdefghi", "content": "hail"})
    tokens = served.client(template).tokenize(chat)
    assert "".join(map(chr, tokens)) == templates.render(getattr(templates, template), chat)


def test_python_clients_get_the_same_care(served):
    chat = [{"role": "assistant", "content": "Hi"}, *CHAT]
    for template, prompt in [
        ("PARTS_ONLY", "<assistant>Hi<user>Hello"),
        ("GEMMA_2", "<user><assistant>Hi<user>Hello<assistant>"),
    ]:
        assert "".join(map(chr, served.client(template).tokenize(chat))) == prompt


def test_a_final_message_is_continued_in_python_as_over_http(tiny, tiny_http):
    for role in ("assistant", "user"):
        chat = [*CHAT, {"role": role, "content": "Well"}]
        tokens = tiny.generate(chat, continue_final_message=True, max_tokens=1).prompt_token_ids
        assert bytes(tokens[-4:]) == b"Well"
        assert tokens == tiny_http.post("/tokenize", messages=chat, continue_final_message=True)["tokens"]
    with pytest.raises(RequestError, match="exclude each other"):
        tiny.tokenize(chat, continue_final_message=True, add_generation_prompt=True)
    with pytest.raises(RequestError, match="continue_final_message applies to chat"):
        tiny.tokenize("Well", continue_final_message=True)


def test_reasoning_effort_reaches_the_template(served):
    http = served("HERMES")
    assert prompt_of(http, CHAT, reasoning_effort="high") == "<user>Hello<effort high><assistant>"
    assert prompt_of(http, CHAT, reasoning_effort="none") == "<user>Hello<effort none><no thought><assistant>"
    assert "reasoning_effort" in http.refusal(CHATS, {"messages": CHAT, "reasoning_effort": "some"})


def test_every_field_of_the_openai_package_is_taken_or_refused_by_name(fake_http):
    part = {"type": "text", "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}
    hints = {
        "messages": [{"role": "user", "content": [part], "name": "Ann"}],
        **dict.fromkeys(("model", "prompt_cache_key", "safety_identifier", "user"), "any"),
        "prediction": {"type": "content", "content": "Hi"},
        "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
        "prompt_cache_retention": "24h",
        "service_tier": "flex",
        "store": True,
        "verbosity": "low",
    }
    plain = {"messages": CHAT, "max_tokens": 4, "seed": 0}
    assert fake_http.post(CHATS, **plain | hints)["choices"] == fake_http.post(CHATS, **plain)["choices"]
    refused = {"moderation": {"model": "any"}, "web_search_options": {}}
    for name, value in refused.items():
        assert name in fake_http.refusal(CHATS, plain | {name: value})
    honoured = (
        "audio frequency_penalty function_call functions logit_bias logprobs max_completion_tokens max_tokens metadata "
        "modalities n parallel_tool_calls presence_penalty reasoning_effort response_format seed stop stream_options "
        "temperature tool_choice tools top_logprobs top_p"
    )
    assert get_type_hints(CompletionCreateParamsBase).keys() == {*hints, *refused, *honoured.split()}


TOO_LARGE = {
    "messages": ([{"role": 1}] * 2049, {}, "2049 messages, and the limit is 2048"),
    "parts": ([user([0] * 70_000)], {}, "more than 65536 JSON values"),
    "template arguments": (CHAT, {"chat_template_kwargs": {"documents": [[0] * 300] * 300}}, "more than 65536 JSON"),
    "characters": ([user("a" * 1010)] * 1000, {}, r"1014000 characters.*--max-prompt-chars"),
}


@pytest.mark.parametrize(("messages", "options", "message"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_chat_past_a_limit_is_refused_before_it_is_read(served, monkeypatch, messages, options, message):
    http, client = served("HERMES"), served.client("HERMES")
    monkeypatch.delattr(PromptEncoder, "_render")
    with pytest.raises(PromptTooLongError, match=message):
        client.generate(messages, **options)
    monkeypatch.delattr(PromptEncoder, "encode")  # so the gateway must refuse by itself
    for path in (CHATS, "/tokenize"):
        assert re.search(message, http.refusal(path, {"messages": messages, **options}))


def test_tools_and_choices_count_toward_a_chats_size_and_media_does_not(served):
    http = served("HERMES")
    assert "JSON values" in http.refusal(CHATS, {"messages": CHAT, "tools": [TOOL] * 10_000})
    assert "lower n" in http.refusal(CHATS, {"messages": CHAT * 1000, "n": 100})
    spoken = reply(audio={"id": "a", "data": "A" * 2_000_000, "transcript": "Hi"})
    assert "Hi" in prompt_of(http, [*CHAT, spoken, *CHAT])
    assert http.post("/tokenize", messages=CHAT * 2048)["count"] > 2048
