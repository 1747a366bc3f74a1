"""Daemons on different loopback addresses, behind one name in a mock DNS server."""

import os
import re
import signal
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dns.message
import dns.rrset
import pytest

import sandboxd
from sandboxd.client import control
from sandboxd.client.remote import channels
from tests.support import wait_until
from tests.support.daemon import Daemon
from tests.support.mcp_host import report, text
from tests.support.tls import probe

pytestmark = pytest.mark.slow
PROBES = 7444


class Pods:
    def __init__(self, site, stack):
        self._site, self._stack, self.daemons = site, stack, {}
        listed = self.listed = set()

        class Resolver(socketserver.BaseRequestHandler):
            def handle(self):
                response = dns.message.make_response(dns.message.from_wire(self.request[0]))
                if (asked := response.question[0]).rdtype == 1 and listed:
                    addresses = [f"127.0.0.{number}" for number in sorted(listed)]
                    response.answer.append(
                        dns.rrset.from_text(asked.name, 0, "IN", "A", *addresses)
                    )
                self.request[1].sendto(response.to_wire(), self.client_address)

        server = stack.enter_context(socketserver.UDPServer(("127.0.0.1", 0), Resolver))
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(server.shutdown)
        site.address = f"dns://127.0.0.1:{server.server_address[1]}/pods.test:{site.port}"

    def add(self, number, rest="", daemon_keys='drain_time = "60s"'):
        """Its sandboxes have its number in $POD."""
        daemon = self.daemons[number] = self._stack.enter_context(Daemon())
        own = f'[daemon]\n{daemon_keys}\n[profiles.default.env]\nPOD = "{number}"\n'
        probes = f'probes = "127.0.0.{number}:{PROBES}"'
        daemon.configure(
            self._site.config(own + rest.replace("$POD", str(number)), ip=number, listen=probes)
        )
        daemon.start()
        self.listed.add(number)
        return daemon

    def calls(self):
        logs = "".join(daemon.log() for daemon in self.daemons.values())
        return logs.count('"event":"call"')


@pytest.fixture
def pods(own_site):
    with ExitStack() as stack:
        yield Pods(own_site, stack)


def status(daemon):
    return control.status(daemon.dirs)


def pod_of(client):
    return int(client.run(["sh", "-c", "echo $POD"]).check().stdout)


def test_calls_are_spread_and_a_new_daemon_is_found(own_site, pods, monkeypatch):
    monkeypatch.setattr(channels, "MAX_AGE_SECONDS", 0.5)
    pods.add(2), pods.add(3)
    with own_site.client() as client:
        wait_until(lambda: {pod_of(client) for _ in range(2)} == {2, 3})
        pods.add(4)
        wait_until(lambda: {pod_of(client) for _ in range(3)} == {2, 3, 4})
    seen = set()

    def one_call_each():
        with own_site.client() as client:
            seen.add(pod_of(client))
        return len(seen) == 3

    wait_until(one_call_each)


def test_a_rolling_update_under_load_loses_and_repeats_no_call(own_site, pods):
    pods.add(2), pods.add(3)
    done, served = threading.Event(), []

    def load(client, number):
        count, data = 0, os.urandom(100_000) if number % 2 else None
        while not done.is_set():
            script = "echo $POD >&2; cat" + "; sleep 0.5" * (number == 0)
            result = client.run(["sh", "-c", script], stdin=data).check()
            assert result.stdout == (data or b"")
            served.append(int(result.stderr))
            count += 1
        return count

    with own_site.client() as client, ThreadPoolExecutor(6) as threads:
        workers = [threads.submit(load, client, number) for number in range(6)]
        try:
            for old, new in ((2, 4), (3, 5), (4, 6), (5, 7)):
                wait_until(lambda old=old: old in served or any(one.done() for one in workers))
                pods.add(new)
                pods.daemons[old].stop()
                pods.listed.remove(old)  # DNS is the last to know
        finally:
            done.set()
        count = sum(one.result() for one in workers)
    assert pods.calls() == count


def test_a_draining_daemon_is_not_ready_finishes_its_call_and_exports_it(own_site, pods, tmp_path):
    export = f'[export]\nocsf = "{tmp_path}/events-$POD"\ninterval = "1h"'
    first, started, go = pods.add(2, export), threading.Event(), threading.Event()

    def late_input():
        go.wait()
        yield b"late"

    with own_site.client() as client, ThreadPoolExecutor(1) as threads:
        command = ["sh", "-c", "echo >&2; cat"]
        slow = threads.submit(
            client.run, command, stdin=late_input(), on_stderr=lambda _: started.set()
        )
        try:
            assert started.wait(30)
            pods.add(3)
            assert probe("127.0.0.2", PROBES, "/readyz")[0] == 200
            os.kill(first.pid, signal.SIGTERM)
            wait_until(lambda: probe("127.0.0.2", PROBES, "/readyz")[0] == 503)
            assert probe("127.0.0.2", PROBES, "/livez")[0] == 200
            assert {pod_of(client) for _ in range(4)} == {3}
        finally:
            go.set()
        assert slow.result().stdout == b"late"
    wait_until(lambda: '"stopped"' in first.log())
    first._process.wait(30)
    assert slow.result().report.call_id in (tmp_path / "events-2").read_text()


def test_a_killed_daemon_fails_only_its_own_calls_and_none_is_repeated(own_site, pods):
    pods.add(2), pods.add(3)
    where, go = {}, threading.Event()

    def wait():
        go.wait()
        yield b""

    def run(client, number):
        def note(said):
            where.setdefault(number, []).append(int(said))

        return client.run(["sh", "-c", "echo $POD; cat"], stdin=wait(), on_stdout=note)

    with own_site.client() as client, ThreadPoolExecutor(4) as threads:
        wait_until(lambda: {pod_of(client) for _ in range(2)} == {2, 3})
        calls = [threads.submit(run, client, number) for number in range(4)]
        try:
            wait_until(lambda: len(where) == 4)
            pods.daemons[2].kill()
            assert {pod_of(client) for _ in range(4)} == {3}
        finally:
            go.set()
        assert sorted(where.values()) == [[2], [2], [3], [3]]
        for number, call in enumerate(calls):
            if where[number] == [3]:
                assert call.result().check()
            else:
                with pytest.raises(sandboxd.UnavailableError, match=r"went away.*not repeated"):
                    call.result()


def test_a_full_daemon_passes_a_call_on(own_site, pods):
    full, _ = pods.add(2, daemon_keys="max_calls = 1\nmax_queue = 0"), pods.add(3)
    started, go = threading.Event(), threading.Event()
    with own_site.client() as client, ThreadPoolExecutor(1) as threads:
        wait_until(lambda: {pod_of(client) for _ in range(2)} == {2, 3})
        waiting = iter(lambda: go.wait() and None, None)
        command = ["sh", "-c", "echo; cat"]
        threads.submit(full.client().run, command, stdin=waiting, on_stdout=lambda _: started.set())
        try:
            assert started.wait(30)
            assert {pod_of(client) for _ in range(4)} == {3}
        finally:
            go.set()


def test_a_call_that_is_still_queued_when_the_drain_ends_runs_elsewhere(own_site, pods):
    first = pods.add(2, daemon_keys='max_calls = 1\ndrain_time = "0.2s"')
    with own_site.client() as client, ThreadPoolExecutor(2) as threads:
        running = threads.submit(client.run, ["sleep", "25"])
        wait_until(lambda: status(first)["running_calls"])
        queued = threads.submit(pod_of, client)
        wait_until(lambda: status(first)["queued_calls"])
        pods.add(3)
        first.stop()
        assert (running.result().report.outcome, queued.result()) == ("cancelled", 3)


def test_a_host_stays_with_its_daemon_and_is_told_what_a_move_has_lost(own_site, pods, counter):
    rest = f"""{counter}
        [trust]
        combination = "deny"
        [tools.reads]
        command = ["true"]
        labels = {{ private = true, untrusted = true }}
        [tools.sends]
        command = ["true"]
        labels = {{ sends = true }}
    """
    pods.add(2, rest), pods.add(3, rest)

    def shell(command):
        return text(host.call("run_shell", {"command": command}))

    def long_result():
        said = text(host.call("run_python", {"code": "print('line\\n' * 20_000)"}))
        return {"id": re.search(r"read_result with id (\S+)", said)[1]}

    with own_site.host("--keep") as host:
        assert report(host.call("sends"))["outcome"] == "ok"
        first = int(shell("A=kept; echo $POD"))
        assert {shell("echo $A $POD").strip() for _ in range(4)} == {f"kept {first}"}
        assert [text(host.call("counter_count")) for _ in range(3)] == ["1", "2", "3"]
        host.call("reads")
        page = long_result()
        assert not host.call("read_result", page).get("isError")

        running = host.start(
            "tools/call", {"name": "run_shell", "arguments": {"command": "sleep 5; echo $A"}}
        )
        wait_until(lambda: status(pods.daemons[first])["running_calls"])
        os.kill(pods.daemons[first].pid, signal.SIGTERM)
        wait_until(lambda: '"stopping"' in pods.daemons[first].log())

        assert "a tool on another daemon" in report(host.call("sends"))["reason"]
        assert "kept" in text(running.result(30))
        long_result()
        assert "make the call again" in text(host.call("read_result", page))
        assert "nothing was run" in shell("echo $A")
        assert shell("echo $A$POD").strip() == str(5 - first)
        assert "what server 'counter' held in memory" in text(host.call("counter_count"))
        assert text(host.call("counter_count")) == "1"
    pods.daemons[first]._process.wait(30)
