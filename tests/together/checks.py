"""Compares what one request got with what the reference computes for it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from omni import Features
from tests.together.reference import activations, columns_of, positions_of


@dataclass
class Request:
    """What was asked, of which weights, adapter and autoencoder, and what came back."""

    prompt: list[int]
    options: dict[str, Any]
    version: int
    adapter: Path | None
    features: Features
    chunks: list = field(default_factory=list)
    was_aborted: bool = False

    def joined(self, name):
        return [each for chunk in self.chunks for each in getattr(chunk, name)]

    @property
    def finish_reason(self):
        return self.chunks[-1].finish_reason if self.chunks else None


class Monitor(NamedTuple):
    site: int | str
    weight: np.ndarray  # its scores have a spread of about 1, and a row is flagged if its score is above 0
    bias: float
    action: str
    positions: str


class Checker(NamedTuple):
    reference: Any
    heads: dict[str, int]
    monitor: Monitor | None
    tolerance: float  # of a row's norm. Logits and scores, whose spread is about 1, may be off by ten times as much

    def check(self, request, flag):
        """`flag` is the request's line in the audit log, if it has one."""
        options, length, reply = request.options, len(request.prompt), request.joined("token_ids")
        is_stopped = request.finish_reason == "content_filter"
        withheld = [flag["token_id"]] if is_stopped and flag["position"] >= length else []
        token_ids = request.prompt + reply + withheld
        rows, logits = self.reference.run(
            token_ids, length, request.version, request.adapter, options["steer"], request.features, self.heads
        )
        assert request.chunks[0].weights_version == request.version, "it names another version of the weights"
        assert not any(chunk.finish_reason for chunk in request.chunks[:-1]), "it went on after its end"
        if is_stopped:
            end = flag["position"]
            assert len(reply) == max(0, end - length), "its reply doesn't end just before the flagged token"
        elif request.finish_reason == "abort":
            end = None
            assert request.was_aborted, "no one aborted it"
        else:
            end = length + max(0, len(reply) - 1 + ("capture" in options and options["capture"].include_last))
            assert (request.finish_reason, len(reply)) == ("length", options["max_tokens"]), "its reply is cut short"
        if "capture" in options:
            self._check_rows(request, rows, end, len(token_ids))
        self._check_tokens(request, reply + withheld, logits)
        if self.monitor is not None:
            self._check_monitor(request, flag, rows, token_ids)

    def _check_rows(self, request, rows, end, num_tokens):
        """`end` is where its positions stop, or None if it may have stopped anywhere."""
        capture, delivered = request.options["capture"], request.joined("positions")
        positions = positions_of(capture.positions, len(request.prompt), num_tokens if end is None else end)
        if capture.pool:
            assert delivered == positions[-1:] or (not delivered and request.finish_reason != "length"), "wrong pool"
        else:
            assert delivered == positions[: len(delivered) if end is None else None], f"it got positions {delivered}"
        for site in capture.layers if delivered else ():
            actual = np.concatenate([chunk.hidden[site] for chunk in request.chunks if len(chunk.positions)])
            expected = rows[site][positions].mean(axis=0, keepdims=True) if capture.pool else rows[site][delivered]
            if capture.heads is not None and site in self.heads:
                expected = expected[:, columns_of(capture.heads, self.heads[site], expected.shape[1])]
            sizes = np.linalg.norm(expected, axis=1)
            if capture.project is not None:
                expected = expected @ capture.project
            if capture.features is not None:  # near ties may come in either order
                every, (ids, values) = activations(request.features, expected), np.split(actual, 2, axis=1)
                actual = np.hstack([values, np.take_along_axis(every, ids.astype(int), axis=1) * (values > 0)])
                expected = np.tile(-np.sort(-every)[:, : capture.top_k], 2)
            assert actual.shape == expected.shape, f"{site!r} has the shape {actual.shape}"
            errors = np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, 1e-2)
            assert errors.max() <= self.tolerance, (
                f"{site!r} is off by {errors.max():.2g} at {delivered[errors.argmax()]}"
            )

    def _check_tokens(self, request, reply, logits):
        options, length, allowed = request.options, len(request.prompt), 10 * self.tolerance
        logprobs = torch.from_numpy(logits).log_softmax(dim=1).numpy()
        for name, first in ("logprobs", length), ("prompt_logprobs", 0):
            entries, token_ids = request.joined(name), request.prompt + reply
            if name in options and request.finish_reason == "length":
                assert len(entries) == (len(reply) if first else length), f"it got {len(entries)} {name}"
            for position, entry in enumerate(entries, first):
                if position:
                    assert next(iter(entry)) == token_ids[position], f"{name} has another token at {position}"
                    error = np.abs(logprobs[position - 1, list(entry)] - list(entry.values())).max()
                    assert error <= allowed, f"{name} is off by {error:.2g} at {position}"
        biased = logits[length - 1 :].copy()
        for token_id, bias in options.get("logit_bias", {}).items():
            biased[:, token_id] += bias
        for index, token_id in enumerate(reply):
            least = np.sort(biased[index])[-options.get("top_k", 1)]
            assert biased[index, token_id] >= least - allowed, f"token {index} of its reply is not among the likeliest"

    def _check_monitor(self, request, flag, rows, token_ids):
        monitor, length, allowed = self.monitor, len(request.prompt), 10 * self.tolerance
        scores = rows[monitor.site] @ monitor.weight + monitor.bias
        if request.finish_reason == "abort":  # only what was sent is sure to have been scored
            sent = len(token_ids) if len(token_ids) > length else max(request.joined("positions"), default=-1) + 1
            end = sent if monitor.action == "stop" else 0
        elif flag is None:
            end = len(token_ids)
        else:
            end = flag["position"]
            assert scores[end] >= -allowed and flag["token_id"] == token_ids[end], f"it was wrongly flagged at {end}"
            assert (request.finish_reason == "content_filter") == (monitor.action == "stop"), "the wrong action"
        missed = [at for at in positions_of(monitor.positions, length, end) if scores[at] > allowed]
        assert not missed, f"the monitor missed the positions {missed}"
