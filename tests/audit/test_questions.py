"""The filters, the report, and what `verify` says of retention."""

import html
import json
import os
import re
import subprocess
from contextlib import closing
from dataclasses import replace

import pytest

from sandboxd.admin.reporting.summary import summarize
from sandboxd.audit.reader import Filter
from sandboxd.audit.writer import AuditWriter
from sandboxd.base.errors import RequestError
from sandboxd.base.report import Denial, DenialKind, Enforced, Flag, Outcome, Report, Usage
from sandboxd.config.config import parse
from tests.audit.records import ids, intent, record
from tests.support import need

HOSTILE = '</text></script><img src=x onerror="document.title=1"><script>document.title=1</script>'
GRANTS = {"network": ["*.a.test", "idle.test"], "write": ["/out"], "limits": {"memory": 1000}}


def fill(audit, machine="laptop"):
    def add(name, arguments=None, hosts=(), tool="fetch", **report):
        about = {"machine": machine, "user": "u", "grants": GRANTS}
        audit.begun(
            replace(
                intent(name, tool=tool, arguments=arguments),
                facts={"policy": "p"},
                particulars=about,
            )
        )
        usage = Usage(peak_memory_bytes=900, written_bytes=0)
        enforced = Enforced("process", "default", ())
        audit.ended(Report(name, Outcome.OK, usage=usage, enforced=enforced, **report), hosts)

    add("reached", {"path": "src/a.py"}, [{"host": "x.a.test", "port": 443, "sent_bytes": 5}])
    add("blocked", denials=(Denial(DenialKind.NETWORK, "b.test:443", 1, "add it"),))
    add("hidden", tool=HOSTILE, denials=(Denial(DenialKind.FILE, "/etc/shadow", 1, HOSTILE),))
    add(
        "flagged",
        {"command": "cat /etc/hosts"},
        flags=(Flag("dangerous_combination", HOSTILE, ()),),
    )
    record(audit, "refused", Outcome.DENIED)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"host": "*.A.test"}, ["reached"]),
        ({"host": "x.a.test:443"}, ["reached"]),
        ({"host": "a.test"}, []),
        ({"host": "b.test"}, ["blocked"]),
        ({"path": "/etc"}, ["hidden", "flagged"]),
        ({"path": "/etc/host"}, []),
        ({"path": "/project/src"}, ["reached"]),
        ({"path": "/project/src/a.py"}, ["reached"]),
        ({"path": "*.py"}, ["reached"]),
        ({"flags": ["*"]}, ["flagged"]),
        ({"flags": ["would_refuse"]}, []),
    ],
)
def test_calls_are_found_by_host_path_and_flag(audit, path, conditions, expected):
    fill(audit)
    assert ids(path, **conditions) == ids(path, 10, **conditions) == expected


def test_a_record_that_retention_emptied_is_not_called_intact(audit, own_daemon):
    record(audit, "call")
    audit.prune(0, None)
    said = own_daemon.cli("audit", "verify").stdout
    assert ("intact" in said, "incomplete" in said, "was only" in said) == (False, True, True)


@pytest.fixture
def fleet(audit, own_daemon, tmp_path):
    """One machine's record as JSON lines, saved on Windows, and another's as a database."""
    fill(audit)
    (directory := tmp_path / "fleet").mkdir()
    lines = own_daemon.cli("audit", "--json").stdout
    (directory / "a.jsonl").write_text("\ufeff" + lines.replace("\n", "\r\n"))
    with closing(AuditWriter(directory / "b.db")) as other:
        fill(other, "desktop")
    return directory


def test_records_of_both_kinds_are_summed_up_alike(fleet):
    summary = summarize([fleet / "a.jsonl", fleet / "b.db"], Filter(), None)
    assert [(one.name, one.counts) for one in summary.machines] == [
        (name, {"ok": 4, "denied": 1, "flagged": 1}) for name in ("u@laptop", "u@desktop")
    ]
    host = summary.hosts["x.a.test:443",]
    assert (host.count, host.machines, host.figures["sent"]) == (2, 2, 10)
    assert summary.refusals["network", "b.test:443", "add it"].count == 2
    assert summary.usage["fetch", "memory"] == (0.9, 900, 1000)
    assert [key[2] for key, _ in summary.unused()] == ["idle.test", "/out"]
    (fleet / "a.jsonl").write_text('{"some": "thing"}')
    with pytest.raises(RequestError, match=r"a\.jsonl:1: is not a call"):
        summarize([fleet / "a.jsonl"], Filter(), None)


def test_an_empty_record_has_a_report_too(own_daemon):
    assert "No calls are on record." in own_daemon.cli("audit", "report", "-o", "-").stdout


PROBE = """<iframe src="report.html" width="1200" height="900" onload="
  const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  document.getElementById('found').textContent = JSON.stringify({
    title: page.title,
    active: all('script, img, link, iframe, [src], [onerror]').length,
    bars: all('svg').map((svg) => [...svg.querySelectorAll('.series rect')]
      .map((bar) => bar.getBoundingClientRect()).filter((box) => box.width * box.height).length),
    overflows: page.documentElement.scrollWidth > 1200,
    cells: all('td').map((cell) => cell.textContent),
  })"></iframe><pre id="found"></pre>"""


@pytest.mark.slow
def test_in_a_browser_the_charts_are_drawn_and_tools_text_stays_text(fleet, own_daemon, tmp_path):
    done = own_daemon.cli("audit", "report", fleet, "-o", tmp_path / "report.html")
    assert done.returncode == 0, done.stderr
    # Without the page's own policy, so that escaping alone has to hold.
    page = (tmp_path / "report.html").read_text()
    assert "default-src 'none'" in page
    (tmp_path / "report.html").write_text(page.replace("Content-Security-Policy", "Unused"))
    (tmp_path / "probe.html").write_text(PROBE)
    options = """--headless --disable-background-networking --disable-component-update
        --disable-sync --disable-quic --no-first-run --allow-file-access-from-files --dump-dom"""
    command = [need("chromium"), *options.split(), f"--user-data-dir={tmp_path}/browser"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.check_output(
        [*command, f"file://{tmp_path}/probe.html"], env=own_daemon.env, text=True
    )
    found = json.loads(html.unescape(re.search(r'<pre id="found">(.*)</pre>', dom)[1]))
    assert (found["title"], found["active"], found["overflows"]) == (
        "sandboxd audit report",
        0,
        False,
    )
    assert [count >= 2 for count in found["bars"]] == [True, True]
    assert {HOSTILE, "x.a.test:443", "idle.test", "u@desktop"} <= set(found["cells"])


def test_what_a_config_offers_and_nobody_called_is_unused(fleet):
    text = 'servers.idle.command = ["s"]\nclients.c.allow = ["fet*", "pay"]'
    unused = summarize([fleet / "b.db"], Filter(), parse(text, "my.toml")).unused()
    found = [key[1:] for key, _ in unused if not key[0]]
    assert found == [("clients.c.allow", "pay"), ("servers", "idle")]
