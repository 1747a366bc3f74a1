"""Identifies the MCP host's process."""

import os
import sys
from pathlib import Path

# Wrappers that may stand between the MCP host and the shim.
_WRAPPERS = {"sh", "dash", "bash", "zsh", "env", "nice", "timeout", "uv", "uvx", "pipx", "poetry"}


def host_process() -> str:
    """An id that all shims of one MCP host share, and that on Linux is never reused."""
    if sys.platform != "linux":
        import socket

        return f"{socket.gethostname()}:{os.getppid()}"
    boot, pid = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.getppid()
    try:
        while True:
            head, _, tail = os.fsdecode(Path(f"/proc/{pid}/stat").read_bytes()).rpartition(")")
            _state, parent, *rest = tail.split()
            if head.partition("(")[2] not in _WRAPPERS:
                return f"{boot}:{pid}:{rest[17]}"  # its start, in ticks since boot
            pid = int(parent)
    except OSError:
        # Hosts that cannot be told apart count as one, which errs on the side of caution.
        return boot
