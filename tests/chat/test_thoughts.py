import re

import pytest

from omni import Capture, Guide, LaunchError
from omni.chat.framings import framing_named
from omni.chat.parts import ReplyParts
from omni.guided.preamble import Preamble
from tests.chat.support import QUESTION, Prepared
from tests.chat_templates import Template
from tests.http import templates

MAY_THINK, THINKING = Preamble("<think>", "</think>"), Preamble("", "</think>")
HARMONY = Template("gptoss").source


def after(prompt, **options):
    return Prepared(templates.HERMES, prompt, reasoning_parser="qwen3", **options)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("?", "<think>\na < b\n</think>\n\n\nyes</think>", ("a < b", "\nyes</think>")),
        ("?", "\nno <think>a</think>", ("", "\nno <think>a</think>")),
        ("?", "<thi", ("", "<thi")),
        ("?", "<think>cut </thi", ("cut </thi", "")),
        ("<think>", "a</</think>b\n", ("a</", "b\n")),
    ],
)
def test_the_split_is_the_same_however_the_text_is_cut(prompt, text, expected):
    for size in range(1, len(text) + 1):
        read = after(prompt).read(text, size)
        assert (read.reasoning, read.text) == expected


@pytest.mark.parametrize(
    ("prompt", "variables", "expected"),
    [
        ("assistant\n", {}, MAY_THINK),
        ("<think> is a tag\nassistant\n", {}, MAY_THINK),
        ("assistant\n<think>\n", {}, THINKING),
        ("assistant\n<think>\n\n</think>\n\n", {}, Preamble()),
        ("assistant\n", {"enable_thinking": False}, Preamble()),
    ],
)
def test_the_end_of_the_prompt_says_whether_a_thought_follows(prompt, variables, expected):
    assert after(prompt, chat_template_kwargs=variables).expected.preamble == expected


@pytest.mark.parametrize(("begun", "expected"), [("<think>Well, so", THINKING), ("<think>a</think>Well", Preamble())])
def test_a_continued_message_may_be_inside_its_thought(begun, expected):
    chat = [*QUESTION, {"role": "assistant", "content": begun}]
    assert after(chat, continue_final_message=True).expected.preamble == expected


def test_without_the_flag_only_a_chat_with_a_template_that_has_thoughts_is_read():
    assert Prepared(HARMONY).expected.reader() is not None
    assert Prepared(HARMONY, "text").expected.reader() is Prepared(templates.GEMMA_2).expected.reader() is None


def test_no_header_of_harmony_reaches_the_text():
    thought = "<|channel|>analysis<|message|>A sum.<|end|><|start|>assistant"
    read = Prepared(HARMONY).read(f"{thought}<|channel|>final <|constrain|>JSON<|message|>four", 1)
    assert (read.reasoning, read.text) == ("A sum.", "four")


def test_an_unknown_parser_is_a_launch_error():
    with pytest.raises(LaunchError, match=r"'qwen' is unknown.*qwen3"):
        framing_named("qwen")


@pytest.mark.parametrize("lead", ["\n" * 99, "<thin"])
def test_an_answer_that_begins_like_a_thought_is_still_the_answer(lead):
    parts = ReplyParts(after("?").expected, 0)
    parts.token_ids = list(map(ord, lead + "g is up"))
    assert all(map(parts.filter(Capture([1], "answer")), range(len(lead), len(parts.token_ids))))


def test_a_template_that_only_opens_thoughts_has_them_too():
    assert Prepared(Template("olmo3_think").source).read("Hm</think>So").reasoning == "Hm"


def test_a_reply_that_ends_inside_a_header_shows_none_of_it():
    whole = "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>"
    ends = [found.end() for found in re.finditer(r">|[a-z]+(?=<)", whole)]
    assert {Prepared(HARMONY).read(whole[:end], reason="length").text for end in ends} == {""}


def test_a_call_of_a_tool_that_was_not_offered_is_not_passed_off_as_the_answer():
    text = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'
    assert Prepared(HARMONY).read(text, 1).text == text


def test_with_thoughts_off_a_guided_reply_is_not_read():
    assert after("?", guide=Guide(regex="<think>"), chat_template_kwargs={"thinking": False}).expected.reader() is None


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [("qwen3_8", "high", "xhigh"), ("mistral_medium_3_5", "low", "high"), ("gptoss", "low", "low")],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(name, asked, given):
    prompt = Prepared(Template(name).source, chat_template_kwargs={"reasoning_effort": asked}).prompt
    assert prompt == Template(name).render(QUESTION, reasoning_effort=given, add_generation_prompt=True)
