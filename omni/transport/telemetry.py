"""OpenTelemetry traces. Nothing here imports that library unless traces are on, or the program already has."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from omni.errors import LaunchError, needs_extra
from omni.transport.usage import Usage

if TYPE_CHECKING:
    from opentelemetry.util.types import AttributeValue

_TRACES_PATH = "/v1/traces"
_HEADERS = ("traceparent", "tracestate")  # and not baggage, which may hold anything


class Traces:
    """One for each process. It sets the process's provider, so a stage's own spans join the request's."""

    def __init__(self, endpoint: str) -> None:
        url = urlsplit(endpoint)
        if url.scheme not in ("http", "https") or not url.netloc:
            raise LaunchError("--otlp-traces-endpoint takes a receiver's HTTP address, such as http://localhost:4318")
        try:
            from opentelemetry import trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise LaunchError(needs_extra("--otlp-traces-endpoint", "traces")) from None
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "omni-serve")})
        exporter = OTLPSpanExporter(endpoint if url.path.strip("/") else url._replace(path=_TRACES_PATH).geturl())
        provider = TracerProvider(resource=resource)  # it sends what is left as the process exits
        provider.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        self._trace, self._tracer = trace, provider.get_tracer("omni")

    def begin(self, usage: Usage, name: str, headers: Mapping[str, str]) -> None:
        from opentelemetry.context import Context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        given = {name: headers[name] for name in _HEADERS if name in headers}
        parent = TraceContextTextMapPropagator().extract(given, Context())
        usage.span = self._tracer.start_span(name, parent, self._trace.SpanKind.SERVER, start_time=usage.arrived_at)

    def end(self, usage: Usage, attributes: Mapping[str, "AttributeValue | None"]) -> None:
        """A model's request gets a span for each phase that it reached."""
        span, inside = usage.span, self._trace.set_span_in_context(usage.span)
        own = {
            "omni.key": usage.caller.name or None,
            "omni.outcome": usage.outcome,
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.generated_tokens,
        }
        span.set_attributes({name: value for name, value in {**own, **attributes}.items() if value is not None})
        if usage.first_token_at:
            span.add_event("first_token", timestamp=usage.first_token_at)
        if usage.admitted_at:
            starts = {"queue": usage.arrived_at, "prefill": usage.admitted_at, "decode": usage.first_token_at}
            ends = usage.admitted_at, usage.first_token_at or usage.ended_at, usage.ended_at
            for (name, start), end in zip(starts.items(), ends, strict=True):
                if start:
                    self._tracer.start_span(name, inside, start_time=start).end(end)
        if usage.has_failed:  # with no message, since that may quote the prompt
            span.set_status(self._trace.StatusCode.ERROR)
        span.end(usage.ended_at)


def within(usage: Usage) -> contextlib.AbstractContextManager[Any]:
    """Makes the request's span the current one, if it has any."""
    if usage.span is None:
        return contextlib.nullcontext()
    from opentelemetry.trace import use_span

    return use_span(usage.span, record_exception=False, set_status_on_exception=False)


def trace_headers() -> dict[str, str]:
    """Of the current span. A program that hasn't imported OpenTelemetry has none."""
    headers: dict[str, str] = {}
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current_span is not None and current_span().get_span_context().is_valid:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers
