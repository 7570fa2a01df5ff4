"""--access-log: a JSON line for each request, with none of its content."""

import logging
from datetime import UTC, datetime

import msgspec

from omni.runtime.json_lines import JsonLines
from omni.transport.usage import Usage

logger = logging.getLogger(__name__)

VERSION = 1


class AccessLog:
    def __init__(self, path: str) -> None:
        self._file = JsonLines(path, "--access-log")
        self._is_failing = False

    def write(self, usage: Usage, **about: object) -> None:
        entry = {
            "version": VERSION,
            "time": datetime.fromtimestamp(usage.arrived_at / 1e9, UTC),
            "key": usage.caller.name or None,
            **about,
            "outcome": usage.outcome,
            "prompt_tokens": usage.prompt_tokens,
            "generated_tokens": usage.generated_tokens,
            "first_token_s": usage.seconds_until(usage.first_token_at),
            "duration_s": usage.seconds_until(usage.ended_at),
            "trace_id": None if usage.span is None else f"{usage.span.get_span_context().trace_id:032x}",
        }
        try:
            self._file.append(msgspec.json.encode(entry))
            self._is_failing = False
        except OSError as error:  # requests are served all the same
            if not self._is_failing:
                logger.error("can't write to the access log, so it will lack lines: %s", error.strerror)
            self._is_failing = True
