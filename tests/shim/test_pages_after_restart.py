import re

import pytest

from tests.support.mcp_host import Host, text


@pytest.mark.slow
def test_an_id_from_before_a_restart_names_no_later_text(own_daemon):
    def long_result(word):
        said = text(host.call("run_shell", {"command": f"yes {word} | head -20000"}))
        return {"id": re.search(r"read_result with id (\w+)", said)[1]}

    with Host(own_daemon) as host:
        old = long_result("old")
        assert own_daemon.cli("stop").returncode == 0
        assert "new\n" in text(host.call("read_result", long_result("new")))
        assert "make the call again" in text(host.call("read_result", old))
