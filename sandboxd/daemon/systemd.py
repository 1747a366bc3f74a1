"""Tells systemd how the daemon is doing, as sd_notify(3) describes. Elsewhere it does nothing."""

import logging
import os
import socket
import time

import anyio

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
            sender.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        log.warning("cannot notify systemd: %s", error)


def notify_reloading() -> None:
    notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")


async def feed_watchdog() -> None:
    """From the event loop, so that a daemon that no longer answers is restarted."""
    period = os.environ.get("WATCHDOG_USEC", "")
    if period.isdecimal() and int(os.environ.get("WATCHDOG_PID", os.getpid())) == os.getpid():
        while True:
            notify("WATCHDOG=1")
            await anyio.sleep(int(period) / 1e6 / 3)
