import pytest

from tests.servers.fixtures import server
from tests.shim.warm import idle_shim, warm_shim  # noqa: F401
from tests.support.daemon import Daemon
from tests.support.mcp_host import LEGACY, MODERN, Host

CONFIG = server("s", "instructions=Be brief.", keys='lifetime = "connection"')


@pytest.fixture(scope="package")
def serving():
    """A daemon with the fixture server, whose tool `s_eval` runs the Python that it is given."""
    with Daemon() as daemon:
        daemon.configure(CONFIG)
        daemon.start().call("run_shell", {"command": "true"})
        with idle_shim(daemon):
            yield daemon


@pytest.fixture(scope="module", params=[LEGACY, MODERN])
def _host(request, serving):
    with Host(serving, revision=request.param, on_elicit=answer) as host:
        host.call("s_eval")
        yield host


@pytest.fixture
def host(_host):
    """One host in each era."""
    _host.notifications.clear()
    _host.questions.clear()
    return _host


def answer(params):
    return {"action": "accept", "content": {"echo": params["message"]}}
