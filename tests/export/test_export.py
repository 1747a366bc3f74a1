import gzip
import json
import sqlite3
import threading
from contextlib import closing

import jsonschema
import psutil
import pytest
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from sandboxd.audit.writer import AuditWriter
from sandboxd.base.errors import ConfigError
from sandboxd.base.report import Denial, DenialKind, Flag, Outcome, Report
from sandboxd.config.config import parse
from sandboxd.config.sections.export import ExportSettings
from sandboxd.export import cursor, events, otlp
from sandboxd.export.__main__ import deliver
from sandboxd.export.ocsf import OCSF_VERSION, OcsfFile
from tests.audit.records import edit, intent, record
from tests.export.collector import Collector
from tests.servers.fixtures import server
from tests.support import wait_until
from tests.support.mcp_host import Host
from tests.support.mocks import HttpMock

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sandboxd.db"


@pytest.fixture
def audit(path):
    with closing(AuditWriter(path)) as writer:
        yield writer


def once(path, sink=None, **settings):
    """One pass of the exporter, for the first stream of these settings."""
    stream = cursor.streams(path.parent, [ExportSettings(**settings)])[0]
    (stop := threading.Event()).set()
    deliver(
        stream, path, lambda: (sink(stream, path) if sink else OcsfFile(stream.target)).send, stop
    )
    return stream


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def chain(path):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as connection:
        return dict(connection.execute("SELECT sequence, hash FROM events"))


def test_ocsf_lines_fit_the_published_schema(audit, path, tmp_path):
    hosts = [{"host": "a.test", "port": 443}, {"host": "10.0.0.1", "port": 80}]
    record(audit, "one", hosts=hosts, tool="odd\ud800\n")
    record(audit, "two", Outcome.DENIED)
    audit.begun(intent("three"))
    audit.answered("three", {"approval_id": "a", "answer": "once"})
    denial, flag = Denial(DenialKind.FILE, "/\udc80", 1, ""), Flag("dangerous_combination", "m", ())
    audit.ended(Report("three", Outcome.FAILED, denials=(denial,), flags=(flag,)))
    once(path, ocsf=str(file := tmp_path / "out/events.jsonl"))
    audit.prune(0, None)
    once(path, ocsf=str(file))
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=OCSF_VERSION))
    validator = jsonschema.Draft202012Validator(schema.get_class_schema("api_activity"))
    for one in (found := lines(file)):
        validator.validate(one)
    assert not validator.is_valid(found[0] | {"actor": "me"})
    assert [one["severity_id"] for one in found] == [1, 1, 4, 1, 1, 4, 1]
    assert found[1]["dst_endpoint"]["hostname"] == "a.test"
    assert [one["unmapped"]["previous"] for one in found[1:]] == [
        one["metadata"]["uid"] for one in found[:-1]
    ]


@pytest.mark.parametrize("asked", [False, True])
def test_arguments_are_sent_only_if_asked_for(audit, path, tmp_path, asked):
    record(audit, "one", arguments={"text": "private"})
    record(audit, "two", tool="notes://private/1")
    once(path, ocsf=str(file := tmp_path / "events.jsonl"), arguments=asked)
    assert ["private" in json.dumps(one) for one in lines(file)] == [asked] * 4


@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM events WHERE sequence > 1",
        "UPDATE events SET hash = 'x' WHERE sequence = 2",
        "UPDATE events SET tool = 'other' WHERE sequence = 3",
        "UPDATE events SET body = '[' WHERE sequence = 3",
        "DELETE FROM events WHERE sequence = 3",
    ],
)
def test_the_far_side_hears_of_an_altered_record(audit, path, tmp_path, change):
    record(audit, "one")
    once(path, ocsf=str(file := tmp_path / "events.jsonl"))
    record(audit, "two")
    edit(path, change)
    once(path, ocsf=str(file))
    severities = [one["severity"] for one in lines(file)]
    assert severities[:2] == ["Informational"] * 2
    assert "Critical" in severities
    once(path, ocsf=str(file))
    assert len(lines(file)) == len(severities)


def test_retention_waits_for_a_collector_that_refuses_and_batches_shrink_to_fit(audit, path):
    status, taken = [503], []

    def logs(exchange):
        request = ExportLogsServiceRequest.FromString(gzip.decompress(exchange.body))
        count = len(request.resource_logs[0].scope_logs[0].log_records)
        answer = 413 if count > 3 else status[0]
        taken.append(count * (answer == 200))
        exchange.reply(status=answer)

    for number in range(5):
        record(audit, f"call-{number}")
    with HttpMock({"/v1/logs": logs}) as mock:
        settings = {"otlp": mock.url(), "headers": {"Authorization": "Bearer t"}}
        stream = once(path, otlp.Logs, **settings)
        assert "503" in stream.load().error
        assert audit.prune(0, None, cursor.delivered([stream])) == 0
        status[0] = 200
        once(path, otlp.Logs, **settings)
    assert (sum(taken), stream.load().error) == (10, None)
    assert mock.requests[-1].headers["Authorization"] == "Bearer t"
    assert audit.prune(0, None, cursor.delivered([stream])) == 10
    assert [one.findings for one in events.after(path, stream.load(), arguments=False)] == [[]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('otlp = "collector:4318"', "collector's address"),
        ('otlp = "https://a.test/v1/logs"', "leave out"),
        ('otlp = "https://me:pw@a.test"', "`headers`"),
        ("arguments = true", "needs `otlp` or `ocsf`"),
    ],
)
def test_a_wrong_export_is_explained(text, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(f"[export]\n{text}", "my.toml")


def exporters(daemon):
    return [p for p in psutil.Process(daemon.pid).children() if "sandboxd.export" in p.cmdline()]


def test_without_export_nothing_is_started(daemon):
    assert daemon.run(["true"]).report.outcome == "ok"
    assert (exporters(daemon), (daemon.dirs.state / "export").exists()) == ([], False)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_call_continues_the_hosts_trace_and_a_killed_daemon_loses_nothing(
    own_daemon, tmp_path, protocol
):
    with Collector(tmp_path, protocol.partition("/")[0]) as collector:
        export = f'[export]\notlp = "{collector.url}"\nprotocol = "{protocol}"\ninterval = "0.1s"\n'
        own_daemon.configure(export + server("s"))
        own_daemon.env["OTEL_SDK_DISABLED"] = "true"
        own_daemon.start()
        with Host(own_daemon) as host:
            host.call("s_eval", {"code": "1"}, meta={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        status = wait_until(
            lambda: (
                (s := json.loads(own_daemon.cli("status", "--json").stdout))["exports"][0]["error"]
                and s
            )
        )
        assert status["exports"][0]["waiting"] > 0
        (exporter,) = exporters(own_daemon)
        exporter.kill()
        own_daemon.kill()
        collector.start()
        own_daemon.start()

        def sent():
            return {one["sandboxd.sequence"]: one["sandboxd.head"] for one in collector.got("logs")}

        wait_until(lambda: sent() == chain(own_daemon.dirs.database))
        (span,) = wait_until(
            lambda: [one for one in collector.got("traces") if one["name"] == "tools/call s_eval"]
        )
        assert (span["trace"], span["parent"], span["gen_ai.tool.name"]) == (
            TRACE,
            PARENT,
            "s_eval",
        )
        assert (span["sandboxd.server.name"], span["sandboxd.server.version"]) == ("s", "1.2")
        assert {one["sandboxd.policy"] for one in collector.got("logs")} == {
            status["policy_sha256"]
        }
        duration = "mcp_server_operation_duration_seconds_count"
        wait_until(lambda: any(one["name"] == duration for one in collector.got("metrics")))
        (exporter,) = exporters(own_daemon)
        own_daemon.stop()
        assert not exporter.is_running()
