"""A reload leaves no old config in memory."""

import os
import signal
import subprocess
import sys

from tests.servers.fixtures import server, value
from tests.support import wait_until

# The daemon, which on a signal prints how many configs it holds.
COUNTING = """
import gc, signal, sys
from sandboxd.cli import main

def count(*_):
    print(sum(type(one).__name__ == "Config" for one in gc.get_objects()), flush=True)

signal.signal(signal.SIGUSR1, count)
sys.argv[1:] = ["serve"]
main()
"""


def test_old_configs_are_freed(own_daemon):
    options = {"env": own_daemon.env, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", COUNTING], **options) as process:
        try:
            wait_until(lambda: own_daemon.pid)
            for number in range(8):
                own_daemon.configure(server("s", grants=f'env.NUMBER = "{number}"'))
                assert value(own_daemon.client(), "os.environ['NUMBER']") == str(number)
            os.kill(process.pid, signal.SIGUSR1)
            assert 1 <= int(process.stdout.readline()) <= 4
        finally:
            process.terminate()
