"""The chart's pods under a real kubelet, called by the Service's name."""

import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import pytest

import sandboxd
from tests.kubernetes.cluster import API, OUTSIDE, OUTSIDE_NAME
from tests.kubernetes.release import CONFIG, EXPORT, NAMESPACE, SERVICE
from tests.support.daemon import Daemon
from tests.support.mcp_host import Host, text
from tests.support.mocks import TcpMock

BOTH = {"sandboxd-0", "sandboxd-1"}
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"

# Prints those of its arguments with which a TLS handshake succeeds.
HANDSHAKES = """
import socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
context.set_alpn_protocols(["h2"])
for target in sys.argv[1:]:
    host, port = target.split(":")
    try:
        context.wrap_socket(socket.create_connection((host, port), 60), server_hostname=host)
        print(target)
    except OSError as error:
        print(target, error, file=sys.stderr)
"""


def hostname(client):
    """The pod that ran a call, and the call's id."""
    result = client.run(["uname", "-n"]).check()
    return result.stdout.decode().strip(), result.report.call_id


def call_each(release, client, pods=BOTH):
    """{pod: the id of a call that it ran}."""
    found = {}
    release.cluster.wait_until(lambda: found.update([hostname(client)]) or found.keys() >= pods)
    return found


@contextmanager
def load(client):
    """Long calls, so that each pod is in one when it ends. Gives them; fails if one is lost."""
    done, stop = [], threading.Event()

    def caller(name):
        while not stop.is_set():
            word = f"{name}-{len(done)}"
            result = client.call(
                "run_shell", {"command": f"sleep 10; echo $HOSTNAME {word}"}
            ).check()
            pod, echoed = text(result.raw).split()
            assert echoed == word
            done.append((pod, result.report.call_id))

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(caller, name) for name in "ab"]
        try:
            yield done
        finally:
            stop.set()
            for one in callers:
                one.result()


def test_calls_spread_over_pods_with_no_privilege(release):
    with release.client() as client:
        call_each(release, client)
        pods = [hostname(client)[0] for _ in range(8)]
        assert min(map(pods.count, BOTH)) >= 2
        result = client.run(
            ["sh", "-c", "tr a-z A-Z <in >out/up"], files={"in": b"hi"}, return_files=True
        )
        assert client.run(["sh", "-c", "mkdir new; stat -c %a new"]).stdout == b"755\n"
    assert result.check().files == {"up": b"HI"}
    assert result.report.enforced.backend == "landlock"
    status = release.inside("sandboxd-0", "sh", "-c", "cat /proc/self/status /proc/mounts")
    for line in ("Uid:\t10001", "CapBnd:\t0000000000000000", "Seccomp:\t2", "overlay / overlay ro"):
        assert line in status


def test_a_wrong_token_is_refused(release):
    options = release.options | {"token": "x" * 32}
    with sandboxd.Client(**options) as client, pytest.raises(sandboxd.DeniedError):
        hostname(client)


def test_a_tool_does_not_reach_the_cluster(release):
    names = ["kubernetes.default.svc.cluster.local:443", "node.test:10250"]
    names += [f"{pod}.{SERVICE}:7443" for pod in sorted(BOTH)]
    pods = [pod["status"] for pod in release.pods().values()]
    addresses = [f"{API}:443", f"{pods[0]['hostIP']}:10250", "127.0.0.1:7443"]
    addresses += [f"{pod['podIP']}:7443" for pod in pods]
    outside = f"{OUTSIDE_NAME}:7443"
    command = ["python3", "-c", HANDSHAKES, outside, *names, *addresses]
    with TcpMock(address=OUTSIDE, port=7443, tls=[OUTSIDE_NAME]), release.client() as client:
        assert release.inside("sandboxd-0", *command).split() == command[3:]

        def reached(profile):
            return client.run(command, profile=profile).check().stdout.decode().split()

        assert reached("default") == []
        assert reached("web") == [outside]
        assert set(reached("cluster")) >= {outside, *names}


def test_a_kept_sandbox_stays_with_its_connection(release):
    env = {f"SANDBOXD_{key.upper()}": str(value) for key, value in release.options.items()}
    with Daemon() as unused, Host(unused, "--keep", env=env) as host:

        def shell(command):
            return text(host.call("run_shell", {"command": command})).strip()

        pod = shell("word=kept; echo $HOSTNAME")
        assert pod in BOTH
        assert [shell("echo $word $HOSTNAME") for _ in range(3)] == [f"kept {pod}"] * 3


def test_an_idempotency_key_is_refused_where_two_pods_could_run_it(release):
    with release.client() as client:
        call_each(release, client)
        for _ in BOTH:
            result = client.call("run_shell", {"command": "echo ran"}, idempotency_key="one")
            assert result.report.outcome == "denied", result
            assert "idempotency" in result.report.reason


def test_a_rolling_update_under_load_loses_no_call(release):
    def identities():
        return {pod["metadata"]["uid"] for pod in release.pods().values()}

    old = identities()
    with release.client() as client:
        call_each(release, client)
        with load(client) as done:
            # The next test wants the token, and this saves it an update of its own.
            release.upgrade(serviceAccount={"mountToken": True})
            release.wait_for_pods()
            call_each(release, client)  # the client has found both new pods
    assert not old & identities()
    print(len(done), "calls")
    record = release.record("sandboxd-0")
    assert {record.get(call) for pod, call in done if pod == "sandboxd-0"} == {"ok"}


def test_a_tool_reads_neither_the_service_account_nor_the_secrets(release):
    release.upgrade(serviceAccount={"mountToken": True})
    release.wait_for_pods()
    paths = [TOKEN, "/run/secrets/sandboxd-tls/tls.key", "/run/secrets/sandboxd-tokens/app"]
    paths += [f"/proc/*/root{TOKEN}", TOKEN.replace("token", "..data/token")]
    paths += ["/state/sandboxd/sandboxd.db", "/var/lib/dpkg/status"]
    script = 'for path; do head -qc1 $path 2>/dev/null | grep -qa . && echo "$path"; done; env'
    command = ["sh", "-c", script, "sh", *paths]
    unconfined = release.inside("sandboxd-0", *command)
    assert unconfined.splitlines()[: len(paths)] == paths
    assert "KUBERNETES_SERVICE_HOST" in unconfined
    with release.client() as client:
        for profile, readable in (("default", set()), ("everything", {"/var/lib/dpkg/status"})):
            said = client.run(command, profile=profile).check().stdout.decode()
            assert set(paths) & set(said.splitlines()) == readable
            assert "KUBERNETES" not in said


def test_a_broken_config_stops_at_one_pod_and_the_other_cannot_be_evicted(release):
    def evict():
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": "sandboxd-0"},
        }
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/sandboxd-0/eviction?dryRun=All"
        given = json.dumps(eviction)
        return release.kubectl("create", "--raw", path, "--filename=-", input=given, check=False)

    def names_the_key():
        return "max_cals" in release.kubectl("logs", "sandboxd-1", check=False).stdout

    wait_until, good = release.cluster.wait_until, release.values
    survivor = release.pods()["sandboxd-0"]["metadata"]["uid"]
    wait_until(lambda: evict().returncode == 0)
    release.upgrade(daemon={"max_cals": 8})
    wait_until(names_the_key)
    with release.client() as client:
        assert [hostname(client)[0] for _ in range(3)] == ["sandboxd-0"] * 3
    assert "disruption budget" in evict().stderr

    release.cluster.helm("rollback", "sandboxd", f"--namespace={NAMESPACE}")
    release.values = good
    release.wait_for_pods()
    assert release.pods()["sandboxd-0"]["metadata"]["uid"] == survivor


def test_a_changed_secret_needs_no_restart(release):
    def accepts(token, pod):
        options = {"token": token, "address": f"{pod}.{SERVICE}:7443"}
        with suppress(sandboxd.DeniedError), sandboxd.Client(**release.options | options) as client:
            return hostname(client)[0] == pod
        return False

    def containers():
        return [
            pod["status"]["containerStatuses"][0]["containerID"] for pod in release.pods().values()
        ]

    old, running = release.options["token"], containers()
    release.replace_token()
    for pod in BOTH:
        release.cluster.wait_until(partial(accepts, release.options["token"], pod))
        assert not accepts(old, pod)
    assert containers() == running


def test_a_killed_pod_fails_only_its_own_calls(release):
    finish, running = threading.Event(), defaultdict(list)

    def until_told():
        finish.wait()
        yield b"finished\n"

    def start_one():
        said, command = bytearray(), ["sh", "-c", "uname -n; grep -q finished"]
        call = threads.submit(client.run, command, stdin=until_told(), on_stdout=said.extend)
        running[release.cluster.wait_until(said.decode).strip()].append(call)

    with release.client() as client, ThreadPoolExecutor(16) as threads:
        call_each(release, client)
        try:
            while running.keys() != BOTH:
                start_one()
            # The kubelet sends SIGKILL once that second is over.
            release.kubectl("delete", "pod/sandboxd-1", "--grace-period=1", "--wait=false")
            for call in running["sandboxd-1"]:
                with pytest.raises(sandboxd.UnavailableError, match=r"sandboxd-1.*may have begun"):
                    call.result(120)
            assert [hostname(client)[0] for _ in range(3)] == ["sandboxd-0"] * 3
        finally:
            finish.set()
        for call in running["sandboxd-0"]:
            call.result().check()
        release.wait_for_pods()
        call_each(release, client)
    outcomes = list(release.record("sandboxd-1").values())
    assert outcomes.count("interrupted") == len(running["sandboxd-1"])


def test_one_pod_runs_a_key_once_and_a_record_outlives_the_scale_down(release):
    with release.client() as client:
        last = call_each(release, client)["sandboxd-1"]
        release.upgrade(replicas={"min": 1, "max": 1})
        release.wait_for_pods()
    with release.client() as client:
        first, again = (
            client.call("run_shell", {"command": "echo $SRANDOM"}, idempotency_key="order").check()
            for _ in range(2)
        )
    assert not first.report.replay_of
    assert (again.report.replay_of, text(again.raw)) == (first.report.call_id, text(first.raw))

    # Nothing was exported so far, so the call can only come from the volume.
    release.upgrade(replicas={"min": 2, "max": 2}, config=CONFIG + EXPORT)
    release.cluster.wait_until(lambda: release.is_exported(last))
