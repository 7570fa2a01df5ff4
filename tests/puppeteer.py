"""A stage that steers a puppet, so that a client which knows nothing of steering gets thoughts, calls and answers."""

import re
from dataclasses import replace

from safetensors.numpy import load_file

from omni import Steer
from omni.pipeline import Generate
from omni.pipeline.stage import RequestOptions
from omni.transport.messages import CHAT_OPTIONS

DAY, QUOTE = "7777", "QUOTE"  # their places in a script


class Puppeteer(Generate):
    """Answers a question with a call for day N, where N - 1 results are in the prompt, and a result by quoting it."""

    def __init__(self, weights, end_id, calls, answer, **options):
        """`calls` has a script for each tool that it knows."""
        super().__init__(**options)
        self._head, self._end_id = load_file(weights)["lm_head.weight"], end_id
        self._calls, self._answer = calls, answer

    async def process(self, request, chunks):
        asked = {name: value for name, value in request.options.items() if name in CHAT_OPTIONS}
        prompt_ids = await self.model.tokenize(request.prompt, **asked)
        text = self._script(request, await self.model.detokenize(prompt_ids))
        script = [*await self.model.tokenize(text, add_special_tokens=False), self._end_id]
        positions = list(range(len(prompt_ids) - 1, len(prompt_ids) - 1 + len(script)))
        steer = Steer("final", 100 * self._head[script], positions=positions, mode="replace")
        steering = {"steer": [steer], "max_tokens": len(script)} if request.options.max_tokens else {}
        async for chunk in super().process(
            replace(request, options=RequestOptions(request.options | steering)), chunks
        ):
            yield chunk

    def _script(self, request, prompt):
        # From the prompt and not the messages, since a template could lose one.
        results = re.findall(r"hail-\d+", prompt)
        known = [tool.function.name for tool in request.options.tools or () if tool.function.name in self._calls]
        roles = [message["role"] for message in request.prompt if message["role"] != "system"]
        if known and roles[-1:] != ["tool"]:
            return self._calls[known[0]].replace(DAY, str(len(set(results)) + 1))
        return self._answer.replace(QUOTE, results[-1] if results else "nothing")
