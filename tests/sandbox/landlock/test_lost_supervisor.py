"""A supervisor that dies while its sandbox is built costs the call nothing."""

# Loaded by the daemon. Kills the first supervisor between its two requests.
KILLER = """
import sys
if sys.orig_argv[-1] == "serve":
    import pathlib, psutil
    from sandboxd.sandbox.supervisor_client import SupervisorClient

    start, mark = SupervisorClient.start, pathlib.Path(__file__).with_name("killed")

    async def kill_and_start(self, parent, handles):
        if not mark.exists():
            victims = psutil.Process(parent._running[0].pid).children(recursive=True)
            for victim in reversed(victims):
                victim.kill()
            psutil.wait_procs(victims, timeout=1)
            mark.write_text(str(len(victims)))
        await start(self, parent, handles)

    SupervisorClient.start = kill_and_start
"""


def test_the_sandbox_is_built_again(own_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(KILLER)
    own_daemon.configure('[daemon]\nparked = 0\n[profiles.default]\nbackend = "landlock"\n')
    done = own_daemon.cli("run", "echo", "ran", env={"PYTHONPATH": str(tmp_path)})
    assert (done.stdout, done.stderr) == ("ran\n", "")
    assert int((tmp_path / "killed").read_text())
