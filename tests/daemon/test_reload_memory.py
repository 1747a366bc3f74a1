"""A reload leaves no old config in memory."""

import os
import signal
import subprocess
import sys

from tests.servers.fixtures import server, value
from tests.support import wait_until
from tests.support.mcp_host import Host

# The daemon, which on a signal prints how many configs and launches of servers it holds.
COUNTING = """
import gc, signal, sys
from sandboxd.cli import main

def count(*_):
    gc.collect()
    kinds = [type(one).__name__ for one in gc.get_objects()]
    print(kinds.count("Config"), kinds.count("Launch"), flush=True)

signal.signal(signal.SIGUSR1, count)
sys.argv[1:] = ["serve"]
main()
"""


def test_old_configs_are_freed_while_a_host_stays_connected(own_daemon):
    def configure(number):
        grants = f'env.NUMBER = "{number}"'
        kept = server("kept", grants=grants, keys='lifetime = "connection"')
        own_daemon.configure(server("s", grants=grants) + kept)

    def holds_few():
        os.kill(process.pid, signal.SIGUSR1)
        configs, launches = map(int, process.stdout.readline().split())
        return 1 <= configs <= 4 and 1 <= launches <= 12

    options = {"env": own_daemon.env, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", COUNTING], **options) as process:
        try:
            wait_until(lambda: own_daemon.pid)
            with Host(own_daemon) as host:
                for number in range(6):
                    configure(number)
                    for name in ("s_eval", "kept_eval"):
                        assert value(host, "os.environ['NUMBER']", name) == str(number)
                wait_until(holds_few)
        finally:
            process.terminate()
