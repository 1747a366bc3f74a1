"""Identifies the MCP host's process."""

import os
from pathlib import Path

import psutil

# Wrappers that may stand between the MCP host and the shim.
_WRAPPERS = {"sh", "dash", "bash", "zsh", "env", "nice", "timeout", "uv", "uvx", "pipx", "poetry"}


def host_process() -> str:
    """An id that all shims of one MCP host share, and that is never reused."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    try:
        host = psutil.Process(os.getppid())
        while host.name() in _WRAPPERS:
            host = psutil.Process(host.ppid())
        # In ticks since boot. psutil's figure moves whenever the clock is set.
        started = Path(f"/proc/{host.pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    except (psutil.Error, OSError):
        # Hosts that cannot be told apart count as one, which errs on the side of caution.
        return boot
    return f"{boot}:{host.pid}:{int(started)}"
