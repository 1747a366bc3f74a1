"""A supervisor that dies while its sandbox is built costs the call nothing."""

import pytest

# Loaded by the daemon. Kills the first DEATHS supervisors between their two requests.
KILLER = """
import sys
if sys.orig_argv[-1] == "serve":
    import psutil
    from sandboxd.sandbox.supervisor_client import SupervisorClient

    start, left = SupervisorClient.start, iter(range(DEATHS))

    async def kill_and_start(self, parent, handles):
        if next(left, None) is not None:
            victims = psutil.Process(parent._running[0].pid).children(recursive=True)
            for victim in reversed(victims):
                victim.kill()
            psutil.wait_procs(victims, timeout=0.3)
        await start(self, parent, handles)

    SupervisorClient.start = kill_and_start
"""


@pytest.mark.parametrize("deaths", [3, 4])
def test_the_sandbox_is_built_again_three_times(own_daemon, tmp_path, deaths):
    (tmp_path / "sitecustomize.py").write_text(f"DEATHS = {deaths}{KILLER}")
    own_daemon.configure('[daemon]\nparked = 0\n[profiles.default]\nbackend = "landlock"\n')
    done = own_daemon.cli("run", "echo", "ran", env={"PYTHONPATH": str(tmp_path)})
    if deaths == 4:
        assert done.returncode
        assert "the sandbox died while it was built" in done.stderr
        done = own_daemon.cli("run", "echo", "ran")
    assert (done.stdout, done.stderr) == ("ran\n", "")
