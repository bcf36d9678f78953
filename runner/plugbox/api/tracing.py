"""Sends the worker's spans to an OpenTelemetry collector, and begins a trace at each request."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPMethod
from importlib.metadata import version

from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plugbox import tracing
from plugbox.errors import InvalidInput
from plugbox.log import log

_PROTOCOL = "http/protobuf"
_UNTRACED = ("/healthz", "/metrics")
_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_LAST_EXPORT_SECONDS = 3


@contextmanager
def traced(app: ASGIApp) -> Iterator[ASGIApp]:
    """Yield the application, traced if the environment names a collector in OpenTelemetry's own variables."""
    if not _variable("ENDPOINT"):
        yield app
        return
    if (_variable("PROTOCOL") or _PROTOCOL) != _PROTOCOL:
        raise InvalidInput(
            f"Plugbox sends traces as {_PROTOCOL}. Unset OTEL_EXPORTER_OTLP_PROTOCOL, or set it to that."
        )
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    logging.getLogger("opentelemetry").handlers = [_ExportFailures()]
    logging.getLogger("opentelemetry").propagate = False
    about = Resource.create({"service.name": "plugbox", "service.version": version("plugbox")})
    provider = TracerProvider(resource=about.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    tracing.enable(tracer := provider.get_tracer("plugbox"))
    try:
        yield _RequestSpans(app, tracer)
    finally:
        tracing.enable(None)
        # A collector that is away would hold up the worker's exit for half a minute.
        (last_export := threading.Thread(target=provider.shutdown, daemon=True)).start()
        last_export.join(_LAST_EXPORT_SECONDS)


def _variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


class _ExportFailures(logging.Handler):
    """Puts the SDK's complaints into the worker's own log, which is JSON and never blocks."""

    def emit(self, record: logging.LogRecord) -> None:
        log.warning("traces_not_sent", reason=record.getMessage()[:300])


class _RequestSpans:
    """Gives each request a span, named for its route. A path or a query may hold a token, so neither is recorded."""

    def __init__(self, app: ASGIApp, tracer: Tracer) -> None:
        self._app, self._tracer, self._propagator = app, tracer, TraceContextTextMapPropagator()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _UNTRACED:
            await self._app(scope, receive, send)
            return
        headers = {
            name.decode(): value.decode("latin-1") for name, value in scope["headers"] if name in _CONTEXT_HEADERS
        }
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "_OTHER"
        with self._tracer.start_as_current_span(
            method,
            self._propagator.extract(headers),
            SpanKind.SERVER,
            {"http.request.method": method},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:

            async def answer(message: Message) -> None:
                if status := message.get("status"):
                    span.set_attribute("http.response.status_code", status)
                    if status >= 500:
                        span.set_status(StatusCode.ERROR)
                await send(message)

            self._propagator.inject(headers)  # A worker that this request is passed on to continues from this span.
            scope["headers"] = [header for header in scope["headers"] if header[0] not in _CONTEXT_HEADERS]
            scope["headers"] += [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
            try:
                await self._app(scope, receive, answer)
            finally:
                if route := getattr(scope.get("route"), "path", None):
                    span.update_name(f"{method} {route}")
                    span.set_attribute("http.route", route)
