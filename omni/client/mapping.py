"""The requests that `map` has submitted and not yet yielded."""

import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from omni.client.base import Prompt, as_capture
from omni.client.chunks import Result
from omni.client.exchange import Awaited
from omni.errors import OmniError, RequestError
from omni.program.sites import LOGITS, own_name
from omni.transport.caller import current_caller
from omni.transport.info import Info
from omni.transport.messages import Options

Item = Prompt | Mapping[str, Any]

_CHARS_PER_TOKEN = 3


class MapWindow:
    """Holds enough requests to keep every server busy, unless their results would take more than `max_bytes`."""

    def __init__(
        self,
        submit: Callable[..., Awaited],
        options: Mapping[str, Any],
        info: Info,
        num_servers: int,
        max_bytes: int = 1 << 30,
    ) -> None:
        self._submit = submit
        self._options = options
        self._info = info
        max_running = current_caller.get().max_running or info.max_running
        self._max_requests = num_servers * min(2 * info.max_num_seqs, max_running or sys.maxsize)
        self._pending: deque[tuple[Awaited, int]] = deque()
        self._bytes, self._max_bytes = 0, max_bytes
        self._widths = lru_cache(1)(lambda program: info.with_program(program).sites | {LOGITS: info.num_logits})

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= self._max_requests or self._bytes >= self._max_bytes

    @property
    def must_yield(self) -> bool:
        """Whether the oldest result is ready, or has to be waited for before anything more is submitted."""
        return bool(self._pending) and (self.is_full or self.oldest.future.done())

    @property
    def oldest(self) -> Awaited:
        return self._pending[0][0]

    def push(self, item: Item) -> None:
        options = {**self._options, **item} if isinstance(item, Mapping) else {**self._options, "prompt": item}
        try:
            if "prompt" not in options and "prompt_embeds" not in options:
                raise RequestError(f'an item that is a dict needs a "prompt": this one has only {list(options)}')
            prompt = options.pop("prompt", None)
            given = {name: value for name, value in options.items() if value is not None}
            size = self._estimate_bytes(given.get("prompt_embeds", prompt), given)
            pending = self._submit(Awaited, prompt, options, retries=True)
        except RequestError as error:
            pending, size = Awaited("", []), 0
            pending.on_error(error)
        self._pending.append((pending, size))
        self._bytes += size

    def pop(self, return_exceptions: bool) -> Result | OmniError:
        """Blocks until the oldest request is over."""
        error = self.oldest.future.exception()
        pending, size = self._pending.popleft()
        self._bytes -= size
        return error if return_exceptions and isinstance(error, OmniError) else pending.result()

    def abandon(self) -> None:
        for pending, _ in self._pending:
            pending.abandon()

    def _estimate_bytes(self, prompt: Any, options: Mapping[str, Any]) -> int:
        capture = as_capture(options.get("capture"))
        if capture is None or capture.pool or capture.positions == "last_prompt":
            return 0
        try:
            is_text = isinstance(prompt, str) or isinstance(prompt[0], Mapping)
            num_rows = len(str(prompt)) // _CHARS_PER_TOKEN if is_text else len(prompt)
            num_rows += options.get("max_tokens", Options().max_tokens)
            names = [own_name(name, self._info.aliases) for name in capture.layer_names(self._info.num_layers)]
            widths = self._widths(options.get("program"))
            width = sum(capture.width(widths.get(str(name), self._info.hidden_size)) for name in names)
            return min(num_rows, self._info.max_model_len) * width * (4 if capture.gradient_of is None else 8)
        except (TypeError, LookupError, ValueError):
            return 0  # the server will refuse it, and say why
