"""Follows docs/rollout.md. The ceiling is mounted in a namespace; /etc itself is never changed."""

import json
import os
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.config.test_system_config import CONFIG, machine  # noqa: F401
from tests.export.collector import Collector, free_port
from tests.export.test_export import chain
from tests.support import ROOT, wait_until
from tests.support.daemon import BIN, Daemon
from tests.support.toolbox import tool

USERS = (61001, 61002, 61003)


class User:
    def __init__(self, uid, daemon, enter):
        self.uid, self.daemon = uid, daemon
        daemon.configure(f'daemon.audit_max_age = "1s"\ntrust.combination = "off"\n{CONFIG}')
        for path in (daemon.home.parent, *daemon.home.parent.rglob("*")):
            os.chown(path, uid, uid)
        ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        self._command = [*enter, f"--wd={daemon.project}", "setpriv", *ids, BIN / "sandboxd"]

    def cli(self, *words):
        command = [*self._command, *words]
        return subprocess.run(command, env=self.daemon.env, capture_output=True, text=True)


@contextmanager
def prometheus(directory, collector):
    """Yields a function that gives the firing alerts, each with its user."""
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "examples/rollout/alerts.yml")],
        "scrape_configs": [
            {"job_name": "otel", "static_configs": [{"targets": [f"127.0.0.1:{collector.port}"]}]}
        ],
    }
    (config := directory / "prometheus.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    options = [f"--config.file={config}", f"--web.listen-address={address}"]

    def firing():
        with suppress(OSError), urllib.request.urlopen(f"http://{address}/api/v1/alerts") as answer:
            labels = [
                a["labels"] for a in json.load(answer)["data"]["alerts"] if a["state"] == "firing"
            ]
            return {(one["alertname"], one["user_name"]) for one in labels}

    with subprocess.Popen([tool("prometheus"), *options], cwd=directory) as process:
        try:
            yield firing
        finally:
            process.kill()


@pytest.mark.root
@pytest.mark.slow
def test_a_ceiling_is_rolled_out_to_three_users_and_every_event_arrives(machine, tmp_path):  # noqa: F811
    with ExitStack() as stack:
        collector = stack.enter_context(Collector(tmp_path)).start()
        firing = stack.enter_context(prometheus(tmp_path, collector))
        base = f'[export]\notlp = "{collector.url}"\ninterval = "0.2s"\n'
        base += '[daemon]\naudit_max_age = "90d"\n'
        strict = base + '[trust]\ncombination = "ask"\n[grants]\nnetwork = []\n'
        machine.put("ceiling.toml", base)
        machine.put("ceiling.report-only.toml", strict)
        users = [User(uid, stack.enter_context(Daemon()), machine.enter) for uid in USERS]

        def calls(name):
            return [user.cli("call", name).returncode for user in users]

        def alerts(name):
            return {(name, str(uid)) for uid in USERS}

        assert calls("wide") == [0, 0, 0]
        before = json.loads(users[0].cli("status", "--json").stdout)
        assert "audit_max_age" in before["overridden"][0]
        assert "combination" in before["would_override"][0]
        wait_until(lambda: firing() == alerts("SandboxdWouldRefuse"))

        collector.kill()
        assert calls("plain") == [0, 0, 0]
        (machine.etc / "ceiling.report-only.toml").replace(machine.etc / "ceiling.toml")
        assert calls("wide") == [1, 1, 1]
        users[0].daemon.kill()
        after = json.loads(
            (users[0].cli("call", "plain") and users[0].cli("status", "--json")).stdout
        )
        assert after["ceiling_sha256"] == before["report_only_sha256"]
        collector.start()

        for user, count in zip(users, (7, 5, 5), strict=True):

            def arrived(uid=user.uid):
                own = (one for one in collector.got("logs") if one["user.id"] == str(uid))
                return {one["sandboxd.sequence"]: one for one in own}

            wait_until(lambda count=count: len(arrived()) == count)
            events = arrived()
            heads = {number: one["sandboxd.head"] for number, one in events.items()}
            assert heads == chain(user.daemon.dirs.database)
            assert [
                (one["sandboxd.outcome"], one["severity"], one["sandboxd.policy"])
                for one in (events[2], events[4], events[5])
            ] == [
                ("ok", "WARN", before["policy_sha256"]),
                ("ok", "INFO", before["policy_sha256"]),
                ("denied", "ERROR", after["policy_sha256"]),
            ]
            assert events[1]["sandboxd.would_override"] == ['trust.combination is "ask"']
            assert "grants.network" in events[2]["sandboxd.flags"][0]
            assert (
                "is intact from event 1 " in user.cli("audit", "verify", "--head", heads[5]).stdout
            )
        wait_until(lambda: (firing() or set()) >= alerts("SandboxdCallRefused"))
