"""Raises a desktop notification for an approval that waits, where there is a session bus."""

import asyncio
import html
import logging
import os

from sandboxd.base.paths import Dirs
from sandboxd.base.text import printable, shorten
from sandboxd.gate.approval.approvals import Approvals, Request

_DELAY_SECONDS = 1.0  # so that one which is answered at once raises none
_TIMEOUT_SECONDS = 5.0
_SERVICE = "org.freedesktop.Notifications"

log = logging.getLogger(__name__)


class Desktop:
    """It speaks D-Bus itself: a `notify-send` on PATH could be one that a tool has written."""

    def __init__(self, dirs: Dirs, approvals: Approvals) -> None:
        self._approvals = approvals
        self._usual_bus = dirs.runtime.with_name("bus")  # some MCP hosts drop the variable
        self._shown = 0  # each replaces the one before, so that none pile up
        self._due: list[Request] = []

    def announce(self, request: Request) -> None:
        if not self._due:
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._notify)
        self._due.append(request)

    def _notify(self) -> None:
        waiting = {one.id for one in self._approvals.pending()}
        due, self._due = [one for one in self._due if one.id in waiting], []
        bus = os.environ.get("DBUS_SESSION_BUS_ADDRESS")
        if not bus and os.path.exists(self._usual_bus):
            bus = f"unix:path={self._usual_bus}"
        if due and bus:
            asyncio.get_running_loop().run_in_executor(None, self._send, bus, _text(due[0]))

    def _send(self, bus: str, text: str) -> None:
        from jeepney import DBusAddress, new_method_call
        from jeepney.io.blocking import open_dbus_connection
        from jeepney.wrappers import unwrap_msg

        address = DBusAddress(f"/{_SERVICE.replace('.', '/')}", _SERVICE, _SERVICE)
        title = "sandboxd needs your approval"
        fields: tuple[object, ...]
        fields = ("sandboxd", self._shown, "dialog-question", title, text, [], {}, -1)
        try:
            with open_dbus_connection(bus) as connection:
                message = new_method_call(address, "Notify", "susssasa{sv}i", fields)
                reply = connection.send_and_get_reply(message, timeout=_TIMEOUT_SECONDS)
                self._shown = int(unwrap_msg(reply)[0])
        except Exception as error:  # jeepney raises many kinds, and none is the call's concern
            log.info("no desktop notification was shown: %s", error)


def _text(request: Request) -> str:
    """Without the arguments, since a locked screen may show it. The body is markup."""
    question = f"Allow {request.client or 'the MCP host'} to {shorten(request.action, 200)}?"
    where = "Answer in the MCP host, or run" if request.waiting else "Run"
    return html.escape(printable(f"{question} {where}: sandboxd approve {request.id}"), quote=False)
