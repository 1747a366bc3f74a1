"""A process that has ended stays within its parent's reach until that has waited for it."""


def test_a_child_that_has_ended_takes_signals_and_gives_a_pidfd(box):
    """Since Python 3.12, asyncio opens a pidfd for each subprocess, however fast that is."""
    assert box.probe("""
        import subprocess
        child = subprocess.Popen(["true"], start_new_session=True)
        def reach():
            signals = [attempt(send, child.pid, 15) for send in (os.kill, os.killpg)]
            return [*signals, attempt(os.pidfd_open, child.pid)]
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        say([reach(), child.wait(), reach()])
    """) == [["ok"] * 3, 0, ["ESRCH"] * 3]
