"""Ends a server in the way that the MCP specification describes, so that its last save lands."""

import signal
from contextlib import suppress

import anyio

from sandboxd.base.errors import HostError
from sandboxd.sandbox.sandbox import Sandbox

# A save that begins up to 2 s after the reply lands. Many servers exit as soon as their input
# closes, and drop their timers, so the input stays open that long.
SAVE_SECONDS = 2.5
EXIT_SECONDS = 2.0  # after its input is closed, and again after SIGTERM

_FIRST_LOOK, _LONGEST_PAUSE = 0.005, 0.1


async def shut_down(sandbox: Sandbox, last_reply: float) -> bool:
    """False if it had to be killed. `last_reply` is on anyio's clock."""
    sandbox.wait_for_children()
    await _until_idle(sandbox, last_reply + SAVE_SECONDS)
    await sandbox.stdin.aclose()
    await _until_idle(sandbox, anyio.current_time() + EXIT_SECONDS)
    sandbox.signal(signal.SIGTERM)
    ended = await sandbox.ends_within(EXIT_SECONDS)
    await kill(sandbox)
    return ended


async def kill(sandbox: Sandbox) -> None:
    sandbox.kill()
    with anyio.move_on_after(2 * EXIT_SECONDS, shield=True), suppress(HostError):
        await sandbox.wait()


async def _until_idle(sandbox: Sandbox, deadline: float) -> None:
    """Waiting longer is no use once it has exited, or sleeps with no timer set."""
    pause = _FIRST_LOOK
    while not await sandbox.ends_within(pause):
        if anyio.current_time() >= deadline or sandbox.is_idle():
            return
        pause = min(2 * pause, _LONGEST_PAUSE)
