"""What a caller learns of a kept server that ended with the daemon."""

import pytest

from tests.servers.fixtures import run, server, value
from tests.support.mcp_host import Host, text

pytestmark = pytest.mark.slow
KEPT = 'lifetime = "connection"'


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_the_first_call_after_a_restart_says_that_the_memory_is_gone(own_daemon, end):
    own_daemon.configure(server("s", keys=KEPT) + "\n" + server("unused", keys=KEPT))
    with Host(own_daemon.start()) as host:
        assert text(run(host, "memory['k'] = 1\nlen(memory)")) == "1"
        assert text(run(host, "len(memory)")) == "1"
        getattr(own_daemon, end)()
        own_daemon.start()
        assert text(host.call("unused_eval", {"code": "1"})) == "1"
        first = run(host, "len(memory)")
        assert (text(first)[0], first.get("isError", False)) == ("0", False)
        assert "what it held in memory is gone" in text(first)
        assert text(run(host, "len(memory)")) == "0"


def test_the_python_client_has_no_connection_and_so_no_memory_to_lose(own_daemon):
    own_daemon.configure(server("s", keys=KEPT))
    client = own_daemon.start().client()
    assert value(client, "memory['k'] = 1\nlen(memory)") == 1
    assert value(client, "len(memory)") == 0
