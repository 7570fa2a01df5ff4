"""Published chat templates, from TRL's package, on a tiny model that is steered to write what each one renders."""

import json
import os
import re
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openai
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken
from transformers.utils.chat_template_utils import render_jinja_template

from tests.http.support import array_object, gateway_for
from tests.servers import serve_in_thread
from tests.tiny_models import byte_tokenizer, save_tiny_model

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

PROPERTIES = {
    "days": {"type": "integer", "description": "How far ahead."},
    "city": {"type": "string", "description": "Where."},
    "metric": {"type": "boolean", "description": "Whether in degrees Celsius."},
    "hours": {"type": "array", "items": {"type": "integer"}, "description": "When."},
    "zip": {"type": "string", "description": "The postal code."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The forecast.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "São Paulo", "days": 2, "hours": [6, 18], "metric": True, "zip": "1000"}
QUESTION = {"role": "user", "content": "Will it rain?"}
THOUGHT, ANSWER, RESULT = "A sum <of> parts.", "It is 4 < 5.", "Hail"
THINKING = {"enable_thinking": True, "thinking": True}

_VOCAB_SIZE = 384
_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|\[/?[A-Z_]{4,}\]|</?s>")
_ADDED = ["<think>", "</think>"]
_TURN_END = re.compile(rf"({_SPECIAL.pattern}|</assistant>)\s*\Z")


class Template:
    """transformers' own rendering of one."""

    def __init__(self, name):
        self.name, self.source = name, (FOLDER / f"{name}.jinja").read_text()

    def render(self, messages, **variables):
        variables = {"bos_token": "<s>", "eos_token": "</s>", **THINKING, **variables}
        try:
            return render_jinja_template([messages], chat_template=self.source, **variables)[0][0]
        except TypeError:  # DeepSeek's take arguments only as text
            as_text = json.loads(json.dumps(messages))
            for call in (call for message in as_text for call in message.get("tool_calls", ())):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            return render_jinja_template([as_text], chat_template=self.source, **variables)[0][0]

    @property
    def supports_tools(self):
        """By TRL's rule: a call and its result both reach the prompt."""
        result = {"role": "tool", "name": FUNCTION["name"], "tool_call_id": "abcdefghi", "content": RESULT}
        try:
            text = self.render([QUESTION, reply(calls=[ARGUMENTS]), result], tools=TOOLS)
        except Exception:
            return False
        return "Paulo" in text and RESULT in text

    def script(self, message, tools=None):
        """What a model writes for this message, and the mark that then ends its turn, if the template has one."""
        prompt = self.render([QUESTION], tools=tools, add_generation_prompt=True).rpartition(QUESTION["content"])[2]
        whole = self.render([QUESTION, message], tools=tools).rpartition(QUESTION["content"])[2]
        pieces = [re.findall(rf"{_SPECIAL.pattern}|</?think>|.", each, re.DOTALL) for each in (prompt, whole)]
        text = "".join(pieces[1][len(os.path.commonprefix(pieces)) :])  # noqa: RUF071
        if prompt.rstrip().endswith("<think>") and "</think>" not in text:  # it leaves thoughts out of its history
            text = f"{message.get('thinking', '')}</think>{text}"
        end = _TURN_END.search(text)
        return (text[: end.start()], end[1]) if end else (text, None)


def reply(content="", thought=THOUGHT, calls=(), name=FUNCTION["name"]):
    message = {"role": "assistant", "content": content}
    if thought:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    if calls:
        message["tool_calls"] = [
            {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": each}}
            for index, each in enumerate(calls)
        ]
    return message


class Puppet:
    """A tiny checkpoint with a template, and a token for each of its marks. A steer makes it write any text."""

    def __init__(self, template, folder):
        self.template, self.folder = template, Path(folder)
        if not (self.folder / "config.json").exists():
            save_tiny_model("qwen3", self.folder, vocab_size=_VOCAB_SIZE, max_position_embeddings=65536)
        weights = load_file(self.folder / "model.safetensors")
        self._head = weights["lm_head.weight"] / np.linalg.norm(weights["lm_head.weight"], axis=1, keepdims=True)
        save_file(weights | {"lm_head.weight": self._head}, self.folder / "model.safetensors", {"format": "pt"})

        self.tokenizer = tokenizer = byte_tokenizer()
        samples = [(reply(ANSWER), None)] + [(reply(calls=[ARGUMENTS]), TOOLS)] * template.supports_tools
        ends = [end for message, tools in samples if (end := template.script(message, tools)[1])] or ["</s>"]
        tokenizer.add_tokens([AddedToken(each, normalized=False) for each in _ADDED])
        marks = dict.fromkeys(["<s>", "</s>", *ends, *_SPECIAL.findall(template.source)])
        tokenizer.add_tokens([AddedToken(each, special=True) for each in marks], special_tokens=True)
        tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template = "<s>", "</s>", template.source
        tokenizer.save_pretrained(self.folder)
        self._end_ids = tokenizer.convert_tokens_to_ids(ends)
        (self.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": self._end_ids}))

    @contextmanager
    def serving(self, **settings):
        with serve_in_thread(model=str(self.folder), device="cpu", kv_cache_tokens=65536, **settings) as client:
            yield client

    def token_ids(self, text):
        return [*self.tokenizer.encode(text, add_special_tokens=False), self._end_ids[-1]]

    def steer(self, text, num_prompt_tokens):
        """The arguments of a `Steer` under which the reply is `text`, as far as a guide lets it be."""
        script, first = self.token_ids(text), num_prompt_tokens - 1
        positions = list(range(first, first + len(script)))
        return {"layer": "final", "vector": 100 * self._head[script], "positions": positions, "mode": "replace"}

    def fields(self, text, num_prompt_tokens):
        """The same, for an HTTP body."""
        steer = self.steer(text, num_prompt_tokens)
        return {"steer": [steer | {"vector": array_object(steer["vector"])}], "temperature": 0}


def try_template(template, folder):
    """Gives "right", or what happened instead. A reply that was misread is "wrong"."""
    puppet = Puppet(template, folder)
    with puppet.serving() as client, gateway_for(client) as http:
        try:
            return try_turns(puppet, http)
        except openai.BadRequestError as error:
            return f"refused: {error.body['message']}"
        except openai.APIError as error:
            return f"failed: {error.message}"


def try_turns(puppet, http):
    for message, tools in (reply(calls=[ARGUMENTS]), TOOLS), (reply(ANSWER), None):
        text, _ = puppet.template.script(message, tools)
        asked = {"messages": [QUESTION], "tools": tools, "chat_template_kwargs": THINKING}
        if (counted := http.respond("/tokenize", asked)).status != 200:
            return f"refused: {json.loads(counted.text)['error']['message']}"
        asked |= puppet.fields(text, json.loads(counted.text)["count"]) | {"return_token_ids": True}
        arguments = {"model": "any", "messages": [], "max_tokens": len(puppet.token_ids(text)), "extra_body": asked}
        [whole] = http.openai.chat.completions.create(**arguments).choices
        if whole.token_ids != puppet.token_ids(text):
            return f"constrained: the guide made {puppet.tokenizer.decode(whole.token_ids)!r} of {text!r}"
        stream = http.openai.chat.completions.create(**arguments, stream=True)
        calls = [(each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls", ())]
        expected = THOUGHT if THOUGHT in text else "", message["content"], calls
        for read in _read([whole.message]), _read([chunk.choices[0].delta for chunk in stream]):
            if read != expected:
                return f"wrong: {text!r} was read as {read}"
        results = [
            {"role": "tool", "tool_call_id": each.id, "content": RESULT} for each in whole.message.tool_calls or ()
        ]
        history = [QUESTION, whole.message.to_dict(), *(results or [QUESTION])]
        prompt = puppet.tokenizer.decode(http.post("/tokenize", messages=history, tools=tools)["tokens"])
        if lost := [word for word in (["Paulo", "1000", RESULT] if tools else [ANSWER]) if word not in prompt]:
            return f"wrong: the history lost {lost}"
    return "right"


def _read(deltas):
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls or ()):
        calls += [[call.function.name, ""]] if call.id else []
        calls[-1][1] += call.function.arguments
    thought, text = ("".join(getattr(each, field, "") or "" for each in deltas) for field in ("reasoning", "content"))
    # The space that a template puts around an answer is the model's own text.
    return thought, text if calls else text.strip(), [(name, json.loads(arguments)) for name, arguments in calls]
