"""A server whose sandbox is killed is not blamed for it."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.servers.fixtures import instances, run, server, value
from tests.support import wait_until

WAIT = "open('{}/waiting', 'w'); time.sleep(600)"


@pytest.mark.parametrize("when", ["starting", "called"])
def test_the_call_says_so_and_the_next_one_works(daemon, configure, when):
    waiting, wait = daemon.project / "waiting", WAIT.format(daemon.project)
    first = f"first=if os.path.exists('{daemon.project}/slow'): {wait}"
    grants = f'write = ["{daemon.project}"]'
    configure("[daemon]\nparked_servers = 0" + server("s", first, grants=grants))
    client = daemon.client()
    if when == "starting":
        (daemon.project / "slow").touch()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(run, client, f"{wait}\n0")
        wait_until(waiting.exists)
        (pid,) = wait_until(lambda: len(found := instances(daemon)) == 1 and found)
        psutil.Process(pid).parent().kill()
        report = call.result().report
    assert report.outcome == "sandbox_error"
    assert "the sandbox was lost" in report.reason
    assert ("did not start" in report.reason) == (when == "starting")
    (daemon.project / "slow").unlink(missing_ok=True)
    assert value(client, "2") == 2
