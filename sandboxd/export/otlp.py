"""Events as OpenTelemetry logs, spans and metrics, by its conventions for MCP."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.logs import LogRecord, SeverityNumber
from opentelemetry.metrics import Observation
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sandboxd.audit.origin import machine, user
from sandboxd.export.cursor import Stream
from sandboxd.export.events import Exported
from sandboxd.export.transport import Grpc, Http

log = logging.getLogger(__name__)

_SCOPE = InstrumentationScope("sandboxd", version("sandboxd"))
_PROPAGATOR = TraceContextTextMapPropagator()
_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_HEARTBEAT_SECONDS = 60
_MAX_SERIES = 500
_DIMENSIONS = ("mcp.method.name", "gen_ai.operation.name", "error.type")
_NAMES = ("gen_ai.tool.name", "gen_ai.prompt.name", "sandboxd.client", "sandboxd.server.name")


class _Sink:
    def __init__(self, stream: Stream, record: Path) -> None:
        transport = Grpc if stream.settings.protocol == "grpc" else Http
        signal = "logs" if stream.signal == "events" else stream.signal
        self._transport = transport(stream.settings, signal)
        self._who = {"host.name": machine(), "user.name": user()}
        # One user may have several records, and each has a chain of its own.
        which = hashlib.sha256(os.fsencode(record)).hexdigest()[:8]
        self._resource = Resource(
            {
                "service.name": "sandboxd",
                "service.version": _SCOPE.version or "",
                "service.instance.id": f"{user()}@{machine()}/{which}",
                "user.id": str(os.geteuid()),
                **self._who,
            }
        )


class Logs(_Sink):
    def send(self, batch: list[Exported]) -> None:
        if not batch:
            return
        answer = self._transport.post(encode_logs([*map(self._log, batch)]).SerializeToString())
        try:
            partial = ExportLogsServiceResponse.FromString(answer).partial_success
        except DecodeError:
            return
        if partial.rejected_log_records:  # OTLP forbids sending these again
            count, why = partial.rejected_log_records, partial.error_message[:200]
            log.warning("the collector rejected %d events: %r", count, why)

    def _log(self, one: Exported) -> ReadableLogRecord:
        span = trace.NonRecordingSpan(_span_of(one)[0]) if one.event.call_id else trace.INVALID_SPAN
        record = LogRecord(
            timestamp=one.event.time * 1000,
            context=trace.set_span_in_context(span),
            severity_text=one.severity.name,
            severity_number=SeverityNumber(one.severity.value),
            body=one.message,
            attributes=one.attributes | self._who,
            event_name=f"sandboxd.{one.event.kind}",
        )
        return ReadableLogRecord(record, self._resource, _SCOPE)


class Traces(_Sink):
    def send(self, batch: list[Exported]) -> None:
        finished = (self._span(one) for one in batch if one.event.outcome)
        if spans := [one for one in finished if one.context and one.context.trace_flags.sampled]:
            self._transport.post(encode_spans(spans).SerializeToString())

    def _span(self, one: Exported) -> ReadableSpan:
        event, (context, parent) = one.event, _span_of(one)
        is_named = one.method in ("tools/call", "prompts/get")
        name = f"{one.method} {one.name}" if is_named else one.method
        failed = trace.Status(trace.StatusCode.ERROR, event.outcome)
        return ReadableSpan(
            one.name if one.method == "activity" else name,
            context,
            parent,
            self._resource,
            one.attributes,
            kind=trace.SpanKind.INTERNAL if one.method == "activity" else trace.SpanKind.SERVER,
            status=trace.Status() if event.outcome == "ok" else failed,
            start_time=(event.started or event.time) * 1000,
            end_time=event.time * 1000,
            instrumentation_scope=_SCOPE,
        )


class Metrics(_Sink):
    """Cumulative since this process started."""

    def __init__(
        self, stream: Stream, record: Path, hashes: Mapping[str, str], backlog: Callable[[], int]
    ) -> None:
        super().__init__(stream, record)
        self._reader = InMemoryMetricReader()
        self._provider = MeterProvider([self._reader], self._resource, shutdown_on_exit=False)
        meter = self._provider.get_meter(_SCOPE.name, _SCOPE.version)
        self._duration = meter.create_histogram(
            "mcp.server.operation.duration", "s", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        self._calls = meter.create_counter("sandboxd.calls", "{call}")
        self._findings = meter.create_counter("sandboxd.findings", "{event}")
        self._network = meter.create_counter("sandboxd.network.io", "By")
        self._last_seen: dict[str, float] = {}
        meter.create_observable_gauge("sandboxd.finding.last_seen", [self._seen], "s")
        policy = self._who | {f"sandboxd.{name}": value for name, value in hashes.items()}
        meter.create_observable_gauge(
            "sandboxd.heartbeat", [lambda _: [Observation(time.time(), policy)]], "s"
        )
        meter.create_observable_gauge(
            "sandboxd.export.backlog", [lambda _: [Observation(backlog(), self._who)]], "{event}"
        )
        self._series: set[tuple[Any, ...]] = set()
        self._counted: set[tuple[int, str]] = set()
        self._next_heartbeat = 0.0

    def send(self, batch: list[Exported]) -> None:
        if not batch and time.monotonic() < self._next_heartbeat:
            return
        for one in batch:
            if (one.sequence, one.previous) not in self._counted:  # by an attempt that failed
                self._counted.add((one.sequence, one.previous))
                self._count(one)
        if data := self._reader.get_metrics_data():
            self._transport.post(encode_metrics(data).SerializeToString())
        self._counted -= {(one.sequence, one.previous) for one in batch}
        self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS

    def _count(self, one: Exported) -> None:
        for finding in one.findings:
            self._findings.add(1, self._who | {"sandboxd.finding": finding})
            self._last_seen[finding] = time.time()
        event, attributes = one.event, one.attributes
        if not event.outcome:
            return
        usage = one.report.get("usage", {})
        for direction, key in (("transmit", "net_sent_bytes"), ("receive", "net_received_bytes")):
            if usage.get(key):
                self._network.add(usage[key], self._who | {"network.io.direction": direction})
        if one.method == "activity":
            return
        names = {key: attributes[key] for key in _NAMES if key in attributes}
        if len(self._series) < _MAX_SERIES:  # a caller chooses the name of an unknown tool
            self._series.add(tuple(names.values()))
        if tuple(names.values()) not in self._series:
            names = dict.fromkeys(names, "_OTHER")
        self._calls.add(1, self._who | names | {"sandboxd.outcome": event.outcome})
        if "mcp.method.name" in attributes and event.outcome != "interrupted":
            kinds = {key: attributes[key] for key in _DIMENSIONS if key in attributes}
            seconds = max(event.time - (event.started or event.time), 0) / 1e6
            self._duration.record(seconds, self._who | names | kinds)

    def _seen(self, _: object) -> Iterator[Observation]:
        for finding, when in self._last_seen.items():
            yield Observation(when, self._who | {"sandboxd.finding": finding})


def _span_of(one: Exported) -> tuple[trace.SpanContext, trace.SpanContext | None]:
    """A call's span and its parent. The ids follow from the call's, so a repeat has the same."""
    carrier = {key: one.facts[key] for key in ("traceparent", "tracestate") if key in one.facts}
    digest = hashlib.sha256(str(one.event.call_id).encode()).digest()
    trace_id, span_id = int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])
    if carrier:
        parent = trace.get_current_span(_PROPAGATOR.extract(carrier)).get_span_context()
        if parent.is_valid:
            flags, state = parent.trace_flags, parent.trace_state
            return trace.SpanContext(parent.trace_id, span_id, False, flags, state), parent
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    return trace.SpanContext(trace_id, span_id, False, sampled), None
