"""An OTLP collector in a process that a test can kill. It decodes with OpenTelemetry's own protos.

It appends what it gets to a file before it acknowledges, and serves the metrics to Prometheus under
the names that the OpenTelemetry specification gives them there.
"""

import gzip
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Collector:
    def __init__(self, directory, protocol="http"):
        self.port, self._protocol = free_port(), protocol
        self.url = f"http://127.0.0.1:{self.port}"
        self._file = directory / f"collected-{self.port}.jsonl"
        self._file.touch()
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        command = [sys.executable, "-P", __file__, self._protocol, str(self.port), self._file]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert self._process.stdout.readline() == b"ready\n"
        return self

    def kill(self):
        if self._process:
            with self._process as process:
                process.kill()
            self._process = None

    def got(self, signal):
        lines = self._file.read_text().split("\n")[:-1]
        return [one for one in map(json.loads, lines) if one["signal"] == signal]


def _value(value):
    kind = value.WhichOneof("value")
    return (
        [*map(_value, value.array_value.values)] if kind == "array_value" else getattr(value, kind)
    )


def _attributes(holder):
    return {pair.key: _value(pair.value) for pair in holder.attributes}


def _logs(body):
    for group in ExportLogsServiceRequest.FromString(body).resource_logs:
        for one in (record for scope in group.scope_logs for record in scope.log_records):
            own = {"severity": one.severity_text, "trace": one.trace_id.hex()}
            yield _attributes(group.resource) | _attributes(one) | own


def _traces(body):
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        for one in (span for scope in group.scope_spans for span in scope.spans):
            ids = {"trace": one.trace_id.hex(), "parent": one.parent_span_id.hex()}
            yield _attributes(one) | ids | {"name": one.name, "status": one.status.code}


def _metrics(body):
    for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
        for metric in (one for scope in group.scope_metrics for one in scope.metrics):
            kind = metric.WhichOneof("data")
            name = metric.name.replace(".", "_") + {"s": "_seconds", "By": "_bytes"}.get(
                metric.unit, ""
            )
            name += {"sum": "_total", "histogram": "_count"}.get(kind, "")
            for point in getattr(metric, kind).data_points:
                field = "count" if kind == "histogram" else point.WhichOneof("value")
                yield {"name": name, "labels": _attributes(point), "value": getattr(point, field)}


def _serve(protocol, port, path):
    lock, series = threading.Lock(), {}

    def take(signal, body):
        found = list({"logs": _logs, "traces": _traces, "metrics": _metrics}[signal](body))
        with lock, open(path, "ab", buffering=0) as file:
            file.write(
                "".join(json.dumps(one | {"signal": signal}) + "\n" for one in found).encode()
            )
            for one in found if signal == "metrics" else ():
                labels = (
                    f"{k.replace('.', '_')}={json.dumps(v)}" for k, v in one["labels"].items()
                )
                series[f"{one['name']}{{{','.join(labels)}}}"] = one["value"]
        return b""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
            self._reply("application/x-protobuf", take(self.path.removeprefix("/v1/"), body))

        def do_GET(self):
            with lock:
                text = "".join(f"{name} {value}\n" for name, value in series.items())
            self._reply("text/plain; version=0.0.4", text.encode())

        def _reply(self, kind, body):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    if protocol == "http":
        server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
        print("ready", flush=True)
        server.serve_forever()
    import grpc
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

    server = grpc.server(ThreadPoolExecutor(3))
    modules = {
        "logs": logs_service_pb2,
        "traces": trace_service_pb2,
        "metrics": metrics_service_pb2,
    }
    for signal, module in modules.items():
        (service,) = module.DESCRIPTOR.services_by_name.values()
        export = grpc.unary_unary_rpc_method_handler(lambda body, _, s=signal: take(s, body))
        handler = grpc.method_handlers_generic_handler(service.full_name, {"Export": export})
        server.add_generic_rpc_handlers([handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    print("ready", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
