"""A tool reaches its allow-list, its own sockets and those that are granted."""

import socket
import struct

import pytest

from tests.support.mocks import HttpMock

pytestmark = pytest.mark.also_root


def test_only_the_allow_list_and_its_own_servers_can_be_reached(box):
    with HttpMock() as allowed, HttpMock() as service, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        box.configure(allowed.allow("api.test"))
        fetched, own, *refused = box.probe(f"""
            import urllib.request
            def fast_open():
                socket.socket().sendto(b"x", socket.MSG_FASTOPEN, ("127.0.0.1", {service.port}))
            def after_closing_its_own():
                socket.create_server(("127.0.0.1", {service.port})).close()
                socket.create_connection(("127.0.0.1", {service.port}))
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"x" * 20, {udp.getsockname()})
            server = socket.create_server(("", 0))
            socket.create_connection(("localhost", server.getsockname()[1])).send(b"own")
            say([
                urllib.request.urlopen("http://api.test:{allowed.port}/").read().decode(),
                server.accept()[0].recv(3).decode(),
                attempt(socket.create_connection, ("127.0.0.1", {service.port})),
                attempt(socket.create_connection, (server.getsockname()[0], {service.port})),
                attempt(socket.create_connection, ("::ffff:127.0.0.1", {service.port})),
                attempt(fast_open),
                attempt(after_closing_its_own),
            ])
        """)
        assert (fetched, own, service.connections) == ("hello\n", "own", 0)
        assert "ok" not in refused
        with pytest.raises(BlockingIOError):
            udp.recv(100)
    assert any(str(service.port) in denial.target for denial in box.last.report.denials)


def test_a_port_that_nothing_can_reach_is_named(box):
    failed = box.python("server = socket.create_server(('', 3000)); sys.exit(1)")
    assert 'publish = ["3000"]' in " ".join(failed.report.notes())


def test_only_its_own_unix_sockets_and_those_named_can_be_reached(box):
    box.configure(read=[box.host])
    abstract = f"\0{box.host}"
    with socket.socket(socket.AF_UNIX) as by_path, socket.socket(socket.AF_UNIX) as by_name:
        for server, address in ((by_path, f"{box.host}/socket"), (by_name, abstract)):
            server.bind(address)
            server.listen()
        code = f"""
            import multiprocessing
            connect = lambda address: attempt(socket.socket(socket.AF_UNIX).connect, address)
            servers = [socket.socket(socket.AF_UNIX) for _ in range(2)]
            for server, address in zip(servers, ("/tmp/own", "\\0own")):
                server.bind(address), server.listen()
            with multiprocessing.Manager() as manager:
                shared = manager.list([1])[0]
            theirs = "{box.host}/socket", {abstract!r}, "{box.daemon.dirs.socket}"
            datagrams = attempt(socket.socketpair, socket.AF_UNIX, socket.SOCK_DGRAM)
            own = [connect("/tmp/own"), connect("\\0own"), shared]
            say([[*map(connect, theirs), datagrams], own])
        """
        theirs, own = box.probe(code)
        assert ("ok" in theirs, own) == (False, ["ok", "ok", 1])
        box.configure(read=[box.host / "socket"])
        assert box.probe(code)[0][0] == "ok"


def test_no_multicast_group_is_joined(box):
    """The kernel would announce the group, which the tool chose, to the machine's network."""
    assert box.probe("""
        import struct
        group = struct.pack("I4xH2x4s120x", 1, socket.AF_INET, socket.inet_aton("239.1.2.3"))
        own, join_group = socket.socket(), 42
        say([
            attempt(own.setsockopt, socket.IPPROTO_IP, join_group, group),
            attempt(own.setsockopt, socket.IPPROTO_IP, socket.IP_TTL, 9),
        ])
    """) == ["ENODEV", "ok"]


@pytest.mark.root
def test_a_root_daemon_connects_a_socket_as_the_tool(process):
    """In namespaces, where Landlock is too old to guard sockets."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{process.host}/socket")
        server.listen()
        shown = process.files({"shown/a": ""}) / "shown"
        process.configure(daemon="max_landlock_abi = 2", read=[shown, path])
        assert (
            process.probe(f"say(attempt(socket.socket(socket.AF_UNIX).connect, '{path}'))") == "ok"
        )
        with server.accept()[0] as accepted:
            peer = accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    assert 0 not in struct.unpack("3I", peer)[1:]


def test_sockets_behave_as_programs_expect(box):
    script = """
        import errno, os, socket
        print(socket.gethostbyname(socket.gethostname()).startswith("127."))
        for family, address in (socket.AF_INET, ("", 0)), (socket.AF_UNIX, "\\0name"):
            with socket.socket(family) as first, socket.socket(family) as second:
                first.bind(address)
                address = first.getsockname() if address[1] == 0 else address
                try:
                    second.bind(address)
                except OSError as error:
                    print(errno.errorcode[error.errno])
                first.close()
                second.bind(address)
                second.listen()
                with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as client:
                    print(errno.errorcode.get(client.connect_ex(address)))
        try:
            os.pidfd_open(-1)
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    said = box.python(script).check().stdout
    assert said == b"True\nEADDRINUSE\nEINPROGRESS\nEADDRINUSE\nNone\nEINVAL\n"
