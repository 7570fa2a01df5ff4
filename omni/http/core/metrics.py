"""Prometheus metrics, and the log line of throughput. The server's own figures cover its ZMQ clients too."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from omni.client.async_client import AsyncClient
from omni.config import MB
from omni.errors import OmniError
from omni.transport.info import Info
from omni.transport.messages import Stats

logger = logging.getLogger("omni")

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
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


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("omni_http_requests", "HTTP replies begun.", ["route", "status"], registry=registry)
        self.sent_bytes = Counter("omni_http_sent_bytes", "Bodies of HTTP replies.", registry=registry)
        self.sessions = Gauge("omni_realtime_sessions", "Open WebSockets.", registry=registry)
        self.finished_choices = Counter(
            "omni_finished_choices", "Of completions and chats.", ["finish_reason"], registry=registry
        )
        self.time_to_first_token = Histogram(
            "omni_time_to_first_token_seconds", "Of each choice over HTTP.", buckets=_SECONDS, registry=registry
        )
        self.request_duration = Histogram(
            "omni_request_duration_seconds", "Of finished generations over HTTP.", buckets=_SECONDS, registry=registry
        )

    def render(self, info: Info, stats: Stats) -> bytes:
        return generate_latest(_Snapshot(info, stats)) + generate_latest(self._registry)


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
