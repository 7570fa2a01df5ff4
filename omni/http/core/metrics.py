"""Prometheus metrics, and the log line of throughput. The server's own figures cover its ZMQ clients too."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from omni.client.async_client import AsyncClient
from omni.config import MB
from omni.errors import OmniError
from omni.transport.caller import Caller
from omni.transport.info import Info
from omni.transport.messages import Stats
from omni.transport.usage import BUCKET_SECONDS, Histogram, Totals

logger = logging.getLogger("omni")

# A field of `Stats`: its metric's name, and its help.
_GAUGES = {
    "running": ("requests_running", "Requests that hold a slot."),
    "waiting": ("requests_waiting", "Requests in the queue."),
    "parked": ("requests_parked", "Requests held back because their reader is behind."),
    "kv_tokens_used": ("kv_cache_used_tokens", "KV cache held by live requests."),
    "state_cache_bytes": ("state_cache_bytes", "Rows kept for cached prefixes."),
    "gradient_bytes": ("gradient_bytes", "Held by requests for gradients, of --gradient-memory-mb."),
    "buffered_bytes": ("buffered_bytes", "Sent to ZMQ clients, and not yet acknowledged."),
    "clients": ("clients", "ZMQ clients, the gateway included."),
    "watchers": ("watchers", "Open watches."),
    "paused": ("paused", "1 between a pause and its resume."),
}
_COUNTERS = {
    "preemptions": "Times that a running request lost its KV blocks.",
    "computed_tokens": "Positions run through the model.",
    "cached_tokens": "Positions taken from the prefix cache.",
    "generated_tokens": "Tokens sampled.",
    "streamed_bytes": "Chunks sent to ZMQ clients, the gateway included.",
}
# Fields of `Totals`.
_KEY_COUNTERS = {
    "requests": "Requests that have ended, over HTTP and ZMQ.",
    "failed_requests": "Those of them that were refused, or failed.",
    "limited_requests": "Times that a limit turned a request away. These count nowhere else.",
    "prompt_tokens": "Tokens in the prompts of requests that have ended.",
    "generated_tokens": "Tokens in their replies.",
}
_HISTOGRAMS = {
    "queue_time": "From a request's arrival until the model begins on it.",
    "time_to_first_token": "From a request's arrival, over HTTP and ZMQ.",
    "request_duration": "Of finished requests, over HTTP and ZMQ.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("omni_http_requests", "HTTP replies begun.", ["route", "status"], registry=registry)
        self.sent_bytes = Counter("omni_http_sent_bytes", "Bodies of HTTP replies.", registry=registry)
        self.sessions = Gauge("omni_realtime_sessions", "Open WebSockets.", registry=registry)
        self.finished_choices = Counter(
            "omni_finished_choices", "Of completions and chats.", ["finish_reason"], registry=registry
        )

    def render(self, info: Info, stats: Stats, totals: Mapping[str, Totals], caller: Caller) -> bytes:
        """Only an admin sees what other keys add to."""
        whole_server = generate_latest(_Snapshot(info, stats)) + generate_latest(self._registry)
        return whole_server * caller.admin + generate_latest(_KeyTotals(totals))


class _KeyTotals(NamedTuple):
    by_key: Mapping[str, Totals]

    def collect(self) -> Iterator[Metric]:
        for field, description in _KEY_COUNTERS.items():
            counter = CounterMetricFamily(f"omni_key_{field}", description, labels=["key"])
            for name, totals in self.by_key.items():
                counter.add_metric([name], getattr(totals, field))
            yield counter
        for field, description in _HISTOGRAMS.items():  # summed, since each has many series
            parts: list[Histogram] = [Histogram(), *(getattr(totals, field) for totals in self.by_key.values())]
            counts = accumulate(map(sum, zip(*(part.counts for part in parts), strict=True)))
            buckets = list(zip(map(floatToGoString, (*BUCKET_SECONDS, math.inf)), counts, strict=True))
            total = sum(part.total for part in parts)
            yield HistogramMetricFamily(f"omni_{field}_seconds", description, buckets, total)


class _Snapshot(NamedTuple):
    info: Info
    stats: Stats

    def collect(self) -> Iterator[Metric]:
        for field, (name, description) in _GAUGES.items():
            yield GaugeMetricFamily(f"omni_{name}", description, getattr(self.stats, field))
        for field, description in _COUNTERS.items():
            yield CounterMetricFamily(f"omni_{field}", description, getattr(self.stats, field))
        usage = _cache_usage(self.info, self.stats)
        yield GaugeMetricFamily("omni_kv_cache_usage_ratio", "Share of the KV cache held by live requests.", usage)


async def log_throughput(client: AsyncClient, interval_s: float) -> None:
    """A line each interval, unless the server was idle."""
    before, since = Stats(), time.monotonic()
    while interval_s:
        await asyncio.sleep(interval_s)
        with contextlib.suppress(OmniError):  # the server's failure is for the server to report
            stats, now = await client.stats(), time.monotonic()
            rates = {name: (getattr(stats, name) - getattr(before, name)) / (now - since) for name in _COUNTERS}
            before, since = stats, now
            if any(rates.values()) or stats.running or stats.waiting:
                logger.info(
                    f"tokens/s: {rates['generated_tokens']:.1f} generated, {rates['computed_tokens']:.1f} computed, "
                    f"{rates['cached_tokens']:.1f} cached; {rates['streamed_bytes'] / MB:.2f} MB/s streamed; "
                    f"{stats.running} running, {stats.waiting} waiting, {stats.parked} parked; "
                    f"KV cache {_cache_usage(await client.info(), stats):.0%} used"
                )


def _cache_usage(info: Info, stats: Stats) -> float:
    return stats.kv_tokens_used / max(info.kv_cache_tokens, 1)
