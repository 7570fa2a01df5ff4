"""The monitors that score every request, the hold on its output until they have, and the audit log."""

import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from safetensors import SafetensorError

from omni.config import MonitorConfig, ServerConfig
from omni.errors import LaunchError, reraising
from omni.loadables import read_floats
from omni.program.binding import BoundProgram
from omni.program.compile import compile_probe, compile_scores
from omni.program.program import Program
from omni.program.readout import Readout
from omni.program.sites import is_encoders
from omni.runtime.json_lines import JsonLines
from omni.transport.info import Info
from scheduling.capture import ENDLESS, Capture, check_positions
from scheduling.delivery.chunks import Details
from scheduling.delivery.reader import Reader
from scheduling.request import GateRows

logger = logging.getLogger(__name__)

AUDIT_VERSION = 1


class Monitor(NamedTuple):
    config: MonitorConfig
    readout: Readout  # of its scores
    capture: Capture  # that chooses its positions

    @property
    def stops(self) -> bool:
        return self.config.action == "stop"


class Flag(NamedTuple):
    """The first position of a request that a monitor scored at or over its threshold."""

    monitor: Monitor
    position: int
    score: float


class Probes:
    """Reads its files at once, so that a bad one fails before a model loads."""

    def __init__(self, config: ServerConfig) -> None:
        self._compilers = [(each, _read_monitor(each)) for each in config.monitors]

    def monitors(self, info: Info) -> list[Monitor]:
        monitors, has_logits = [], info.pooled_head or (info.generates and info.backend != "fake")
        for config, compile_for in self._compilers:
            capture = Capture([], config.positions)
            with reraising(ValueError, LaunchError, f"monitor {config.name!r}"):
                reached = capture.select(info.max_model_len - 1, [0] if info.media else [])
                if not reached or reached[0] >= info.max_model_len:
                    raise ValueError(f"no request to this model has the positions {config.positions!r}")
                if (readout := compile_for(info)).uses_head and not has_logits:
                    raise ValueError('the site "logits" needs an LM head, and this model has none')
                if any(is_encoders(site.name) for site in readout.sites):
                    raise ValueError("it reads the encoder, and a monitor can hold back only a decoder's rows")
                monitors.append(Monitor(config, readout, capture))
        return monitors


class Screening:
    """One request's `Gate`. A token's row is computed a step after the token, which waits here until it is scored."""

    def __init__(
        self,
        monitors: Mapping[Reader, Monitor],
        prompt: range,
        on_flag: Callable[[Flag], object],
        *,
        causal: bool,
    ) -> None:
        self.closed_at: int | None = None
        self.texts: list[str] = []
        self._unflagged = dict(monitors)
        self._on_flag = on_flag
        self._causal = causal
        screened = [reader.positions for reader, monitor in monitors.items() if monitor.stops and reader.positions]
        self._screened_end = max((positions[-1] + 1 for positions in screened), default=0)
        # The position of each held list's first entry.
        self._firsts = dict.fromkeys(("token_ids", "logprobs"), prompt.stop)
        self._firsts |= dict.fromkeys(("prompt_logprobs", "prompt_ranks"), prompt.start)
        self._held: dict[str, list[Any]] = {name: [] for name in self._firsts}

    def inspect(self, fed: Sequence[GateRows]) -> None:
        """Only each monitor's first flag counts, and none past a stop."""
        flags = []
        for reader, positions, rows in fed:
            if monitor := self._unflagged.get(reader):
                scores = rows.ravel()
                if len(flagged := np.flatnonzero(~(scores < monitor.config.threshold))):  # so that NaN is flagged
                    flags.append(Flag(monitor, positions[flagged[0]], float(scores[flagged[0]])))
                    del self._unflagged[reader]
        for flag in sorted(flags, key=lambda each: (each.position, each.monitor.stops)):
            self._on_flag(flag)
            if flag.monitor.stops:
                self.closed_at = flag.position if self._causal else 0  # an encoder's earlier rows have seen it too
                return

    def release(self, token_ids: list[int], details: Details, inspected_end: int) -> tuple[list[int], str]:
        cleared = ENDLESS if inspected_end >= self._screened_end else inspected_end
        cleared = cleared if self.closed_at is None else self.closed_at
        passing: Any = details
        passing["token_ids"] = token_ids
        for name, held in self._held.items():
            held += passing.pop(name, ())
            if released := held[: max(0, cleared - self._firsts[name])]:
                passing[name] = released
                self._firsts[name] += len(released)
                del held[: len(released)]
        token_ids = passing.pop("token_ids", [])
        text, self.texts = "".join(self.texts[: len(token_ids)]), self.texts[len(token_ids) :]
        return token_ids, text


class AuditLog:
    """A JSON line for each flag."""

    def __init__(self, path: str | None) -> None:
        self._file = None if path is None else JsonLines(path, "audit_log")

    def write(self, flag: Flag, token_ids: Sequence[int], request: Mapping[str, Any], origin: int = 0) -> None:
        entry = {
            "version": AUDIT_VERSION,
            "time": datetime.now(UTC),
            "monitor": flag.monitor.config.name,
            "action": flag.monitor.config.action,
            "position": flag.position - origin,
            "token_id": token_ids[flag.position],
            "score": flag.score,
        }
        line = msgspec.json.encode(entry | dict(request))
        if self._file is None:
            logger.warning("flagged: %s", line.decode())
            return
        try:
            self._file.append(line)
        except OSError as error:  # the request is stopped all the same
            logger.error("can't write to the audit log (%s): %s", error.strerror, line.decode())


def _read_monitor(config: MonitorConfig) -> Callable[[Info], Readout]:
    """Gives what compiles it, once the model is known."""
    with reraising(ValueError, LaunchError, f"monitor {config.name!r}"):
        check_positions(config.positions)
        if config.program is not None:
            program = Program.load(config.program)
            return lambda info: compile_scores(info, BoundProgram(program, info))
        assert config.layer is not None and config.probe is not None
        weight, bias = _read_probe(config.probe)
        return partial(compile_probe, layer=config.layer, weight=weight, bias=bias)


def _read_probe(path: str) -> tuple[np.ndarray, float]:
    with reraising((OSError, SafetensorError), ValueError, f"can't read {path} as safetensors"):
        tensors = read_floats(Path(path).expanduser())
    if not tensors.keys() >= {"weight", "bias"}:
        raise ValueError(f"{path} must hold `weight` and `bias`, and it has {list(tensors)}")
    weight, bias = tensors["weight"], tensors["bias"]
    if weight.size not in weight.shape or bias.size != 1:  # torch saves a Linear's as [1, width] and [1]
        raise ValueError(f"weight and bias are {list(weight.shape)} and {list(bias.shape)}, not [width] and []")
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise ValueError(f"{path} holds NaN or infinity")
    return weight.ravel(), bias.item()
