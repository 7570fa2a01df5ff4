import pytest

from omni import LaunchError
from omni.guided.thoughts import ReasoningParser, Thought, ThoughtSplitter

MAY_THINK, THINKING = Thought("<think>", "</think>"), Thought("", "</think>")


@pytest.mark.parametrize(
    ("thought", "text", "expected"),
    [
        (MAY_THINK, "<think>a < b</think>\n\n\nyes</think>", ("a < b", "\nyes</think>")),
        (MAY_THINK, "\nno <think>a</think>", ("", "\nno <think>a</think>")),
        (MAY_THINK, "<thi", ("", "<thi")),
        (MAY_THINK, "<think>cut </thi", ("cut </thi", "")),
        (THINKING, "a</</think>b\n", ("a</", "b\n")),
        (None, "<think>a</think>\nb", ("", "<think>a</think>\nb")),
    ],
)
def test_the_split_is_the_same_however_the_text_is_cut(thought, text, expected):
    for size in range(1, len(text) + 1):
        splitter = ThoughtSplitter(thought)
        pieces = [splitter.push(text[start : start + size], last=False) for start in range(0, len(text), size)]
        pieces.append(splitter.push("", last=True))
        assert tuple(map("".join, zip(*pieces, strict=True))) == expected


@pytest.mark.parametrize(
    ("prompt", "template_options", "expected"),
    [
        ("assistant\n", {}, MAY_THINK),
        ("<think> is a tag\nassistant\n", {}, MAY_THINK),
        ("assistant\n<think>\n", {}, THINKING),
        ("assistant\n<think>\n\n</think>\n\n", {}, None),
        ("assistant\n", {"enable_thinking": False}, None),
    ],
)
def test_the_end_of_the_prompt_says_whether_a_thought_follows(byte_tokenizer, prompt, template_options, expected):
    parser = ReasoningParser("qwen3", byte_tokenizer)
    assert parser.thought_after(list(prompt.encode()), template_options) == expected


def test_an_unknown_parser_is_a_launch_error(byte_tokenizer):
    with pytest.raises(LaunchError, match=r"'qwen' is unknown.*qwen3"):
        ReasoningParser("qwen", byte_tokenizer)
