"""The TCP listener, as any gRPC client sees it."""

import socket
from functools import partial

import grpc
import psutil
import pytest
from google.protobuf import message_factory
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from sandboxd.rpc.v1 import function_pb2, sandboxd_pb2, trust_pb2
from sandboxd.rpc.v1.sandboxd_pb2_grpc import SandboxServiceStub
from tests.support import tls, wait_until
from tests.support.tls import Authority, free_port

METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in (sandboxd_pb2, function_pb2, trust_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
SERVED = {"ListTools", "CallTool", "Forward", "Run", "Connect", "CallFunction"}
# Each of these was judged to name nothing of the daemon's machine. Judge a new one likewise.
HARMLESS = {
    "Caller": "client connection_id only_server host_process capabilities_json on_demand host_name",
    "ShellOptions": "profile keep",
    "History": "exposures kept",
    "CallToolRequest": "name arguments_json meta_json tag",
    "ForwardRequest": "method params_json tag",
    "RunRequest": "stdin close_stdin signal close_output",
    "Command": "argv profile env timeout_seconds return_files no_input merge_stderr",
    "File": "path content",
    "Terminal": "rows columns",
    "Answer": "question_id result_json error_json",
    "CallFunctionRequest": "name script arguments_json sensitive profile preload",
}


def status(channel, path, request=b"", metadata=None):
    call = channel.unary_stream(path)(request, metadata=metadata, timeout=30)
    try:
        list(call)
    except grpc.RpcError:
        return call.code(), call.details()
    return grpc.StatusCode.OK, ""


def lists_tools(site, token):
    with site.channel() as channel:
        path, bearer = "/sandboxd.v1.SandboxService/ListTools", f"Bearer {token}"
        return status(channel, path, b"", [("authorization", bearer)])[0] is grpc.StatusCode.OK


def one_field_at_a_time(descriptor):
    """Each plain field beneath a message, and the keywords of a message that has only it."""
    for field in descriptor.fields:
        if field.message_type and field.message_type.GetOptions().map_entry:
            yield field, {field.name: {"A": "x"}}
        elif field.message_type:
            for leaf, inner in one_field_at_a_time(field.message_type):
                yield leaf, {field.name: [inner] if field.is_repeated else inner}
        else:
            value = {field.TYPE_STRING: "x", field.TYPE_BYTES: b"x"}.get(field.type, 1)
            yield field, {field.name: [value] if field.is_repeated else value}


def test_nothing_listens_on_tcp_by_default(daemon, site):
    def listening(one):
        return [c for c in psutil.Process(one.pid).net_connections() if c.status == "LISTEN"]

    assert not listening(daemon)
    assert listening(site.daemon)


def test_every_rpc_needs_a_token_and_only_those_that_run_calls_are_served(site):
    with site.channel() as channel:
        for path in [*METHODS, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
            for wrong in (None, [("authorization", "Bearer ")], [("authorization", site.token)]):
                assert status(channel, path, b"", wrong)[0] is grpc.StatusCode.UNAUTHENTICATED
            _, said = status(channel, path, b"", site.bearer)
            assert ("not served over TCP" not in said) == (path.rpartition("/")[2] in SERVED), path
    assert site.daemon.pid


def test_every_request_field_is_refused_unless_it_is_known_to_be_harmless(site):
    refused = set()
    with site.channel() as channel:
        for path, method in METHODS.items():
            kind = message_factory.GetMessageClass(method.input_type)
            fields = one_field_at_a_time(method.input_type) if method.name in SERVED else ()
            for field, values in fields:
                code, said = status(channel, path, kind(**values).SerializeToString(), site.bearer)
                if field.name in HARMLESS.get(field.containing_type.name, "").split():
                    assert "only for callers on" not in said, field.full_name
                else:
                    assert code is grpc.StatusCode.PERMISSION_DENIED, field.full_name
                    assert f"`{field.name}` is only for callers on" in said
                    refused.add(field.name)
    assert refused >= {"project", "environment", "read", "interpreter", "profile_json", "explain"}


def test_a_plain_grpc_client_runs_a_command(site):
    command = sandboxd_pb2.RunRequest(command={"argv": [b"echo", b"hello"]})
    with site.channel() as channel:
        responses = list(SandboxServiceStub(channel).Run(iter([command]), metadata=site.bearer))
    assert b"".join(one.stdout for one in responses) == b"hello\n"


def test_a_caller_without_tls_gets_nothing(site):
    with grpc.insecure_channel(site.address) as channel:
        code, _ = status(channel, "/sandboxd.v1.SandboxService/ListTools", b"", site.bearer)
    assert code is grpc.StatusCode.UNAVAILABLE


def test_health_is_told_to_anyone_and_a_broken_config_to_no_one(site):
    with site.channel() as channel:
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        watch = health.Watch(HealthCheckRequest(), metadata=site.bearer)
        assert next(watch).status == HealthCheckResponse.SERVING
        site.configure("private_word = 1")
        _, said = status(channel, "/sandboxd.v1.SandboxService/ListTools", b"", site.bearer)
        assert "config is broken" in said
        assert "private_word" not in said
        assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING


def test_a_strangers_requests_are_never_read(site):
    process, large = psutil.Process(site.daemon.pid), bytes(32 << 20)

    def peak():
        with open(f"/proc/{process.pid}/status") as lines:
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))

    before = peak()
    with site.channel() as channel:
        paths = ["/sandboxd.v1.FunctionService/CallFunction", "/grpc.health.v1.Health/Check"] * 2
        calls = [channel.unary_unary(path).future(large, timeout=30) for path in paths]
        assert [one.code().name for one in calls] == ["UNAUTHENTICATED", "OK"] * 2
    assert peak() - before < 16 << 20


def test_mounted_secrets_rotate_and_probes_answer(own_site):
    site, port = own_site, free_port()
    site.configure(listen=f'probes = "127.0.0.1:{port}"')
    site.daemon.start()

    probe = partial(tls.probe, "127.0.0.1", port)
    idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(70)]
    assert [*map(probe, ["/livez", "/readyz", "/"])] == [(200, b""), (200, b""), (404, b"")]
    for one in idle:
        one.close()

    assert lists_tools(site, site.token)
    site.mount_tokens("\ufeff# app\r\n  first-new-token-0123 \r\n\nsecond-new-token-0123\nshort")
    assert not lists_tools(site, site.token)
    assert not lists_tools(site, "short")
    assert lists_tools(site, "first-new-token-0123")
    token = "second-new-token-0123"
    assert lists_tools(site, token)

    new = Authority("next authority")
    certificate, key = new.issue("localhost")
    site.mount_certificate(certificate, new.issue("localhost")[1])
    assert lists_tools(site, token)
    assert "is not the key of" in site.daemon.log()
    site.mount_certificate(certificate, key)
    assert not lists_tools(site, token)
    site.ca.write_bytes(new.pem)
    assert lists_tools(site, token)

    site.configure("broken", listen=f'probes = "127.0.0.1:{port}"')
    wait_until(lambda: probe("/readyz")[0] == 503)
    assert probe("/livez")[0] == 200
    site.daemon.configure("")
    assert not lists_tools(site, token)
    site.configure()
    wait_until(lambda: lists_tools(site, token))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("tls/tls.key", "tls/gone", "listen.key: cannot read"),
        ("tls/tls.crt", "tls/tls.key", "holds no certificate"),
    ],
)
def test_a_daemon_that_cannot_listen_as_configured_does_not_start(own_site, old, new, said):
    own_site.daemon.configure(own_site.config().replace(old, new))
    result = own_site.daemon.cli("serve")
    assert result.returncode == 1
    assert said in result.stderr


def test_connections_beyond_the_limit_are_closed(own_site):
    own_site.configure(listen="max_connections = 2")
    own_site.daemon.start()
    idle = [socket.create_connection(("127.0.0.1", own_site.port)) for _ in range(2)]
    wait_until(lambda: not lists_tools(own_site, own_site.token), timeout=8)
    for one in idle:
        one.close()
    wait_until(lambda: lists_tools(own_site, own_site.token))
