"""OpenTelemetry spans. Nothing is imported, and a span costs nothing, until `enable` has been called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

#: Names, numbers and outcomes only: never a prompt, an argument, a result or a secret.
Attributes = Mapping[str, str | int | float | bool]

_tracer: Tracer | None = None
_NOTHING = nullcontext()


def enable(tracer: Tracer | None) -> None:
    global _tracer
    _tracer = tracer


def is_enabled() -> bool:
    return _tracer is not None


def span(name: str, attributes: Attributes | None = None) -> AbstractContextManager[Span | None]:
    """Time a block, as a child of the current span. Tasks that it starts get this span as their parent."""
    return _span(_tracer, name, attributes) if _tracer else _NOTHING


def begin(name: str, attributes: Attributes | None = None) -> Callable[[str | None], None] | None:
    """Start a span for work that ends in a callback. Call the result then, with an error's code or None."""
    if not _tracer:
        return None
    started = _tracer.start_span(name, attributes=attributes)

    def end(error: str | None) -> None:
        if error:
            _fail(started, error)
        started.end()

    return end


@contextmanager
def _span(tracer: Tracer, name: str, attributes: Attributes | None) -> Iterator[Span]:
    # An exception's message may quote a server or a model, so only its kind is recorded.
    with tracer.start_as_current_span(
        name, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield current
        except Exception as error:
            _fail(current, getattr(error, "code", type(error).__name__))
            raise


def _fail(failed: Span, kind: object) -> None:
    from opentelemetry.trace import StatusCode

    failed.set_attribute("error.type", str(kind))
    failed.set_status(StatusCode.ERROR)
