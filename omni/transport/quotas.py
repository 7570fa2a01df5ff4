"""Holds each named key to its `max_running` and its `tokens_per_minute`."""

import time
from collections import Counter
from collections.abc import Callable

from omni.errors import RequestError
from omni.transport.caller import Caller
from omni.transport.messages import Prompt, Submit
from omni.transport.usage import Usage

_CHARS_PER_TOKEN = 4
_OPEN_ENDED_TOKENS = 256  # what a reply is taken to need if it may fill the context


class Quotas:
    """A key's allowance of tokens refills steadily. A request holds an estimate of its own, and pays when it ends."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._num_open: Counter[str] = Counter()  # by the key's name
        self._reserved: Counter[str] = Counter()
        self._estimates: dict[Usage, int] = {}
        self._spent: dict[str, tuple[float, float]] = {}  # the tokens not yet refilled, and when that was so

    def num_open(self, caller: Caller) -> int:
        return self._num_open[caller.name]

    def has_its_part(self, caller: Caller, limit: int) -> bool:
        """Of a limit that the keys with requests share. Until it has, no other key's queue shuts it out."""
        return self.num_open(caller) * len(self._num_open) > limit

    def admit(self, submit: Submit, usage: Usage) -> None:
        """Or raise. A request of any size gets in while some of the allowance is left."""
        caller, name = submit.caller, submit.caller.name
        if caller.max_running and self._num_open[name] >= caller.max_running:
            reason = f"the key {name!r} has {caller.max_running} requests under way (max_running)"
            raise RequestError(f"{reason}: try again", retryable=True)
        if limit := caller.tokens_per_minute:
            spent = self._still_spent(name, limit)
            if spent + self._reserved[name] >= limit:
                wait_s = max(1.0, min(spent, spent + self._reserved[name] - limit) * 60 / limit)
                reason = f"the key {name!r} has used its {limit} tokens a minute (tokens_per_minute)"
                raise RequestError(f"{reason}: try again in {wait_s:.0f} s", retryable=True, retry_after_s=wait_s)
        self._estimates[usage] = estimate = _estimate(submit) if limit else 0
        self._reserved[name] += estimate
        self._num_open[name] += 1

    def settle(self, usage: Usage) -> None:
        """Harmless for a request that was refused."""
        if (estimate := self._estimates.pop(usage, None)) is None:
            return
        name, limit = usage.caller.name, usage.caller.tokens_per_minute
        self._reserved[name] -= estimate
        self._num_open[name] -= 1
        if not self._num_open[name]:
            del self._num_open[name]
        if limit:
            spent = self._still_spent(name, limit) + usage.prompt_tokens + usage.generated_tokens
            self._spent[name] = spent, self._clock()

    def _still_spent(self, name: str, limit: int) -> float:
        spent, then = self._spent.get(name, (0.0, 0.0))
        return max(0.0, spent - (self._clock() - then) * limit / 60)


def _estimate(submit: Submit) -> int:
    options = submit.options
    reply = min(options.max_tokens, _OPEN_ENDED_TOKENS) if options.fit_max_tokens else options.max_tokens
    return max(0, reply) + _prompt_tokens(submit.prompt or "")


def _prompt_tokens(prompt: Prompt) -> int:
    if isinstance(prompt, str):
        return len(prompt) // _CHARS_PER_TOKEN
    if not isinstance(prompt[0], dict):
        return len(prompt)
    contents = [message.get("content") for message in prompt if isinstance(message, dict)]
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return sum(len(text) for text in texts if isinstance(text, str)) // _CHARS_PER_TOKEN
