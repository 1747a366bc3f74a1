"""Waits for the end of a login: from a browser on this machine, or pasted from another's."""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit

import anyio

from sandboxd.base.errors import HostError, RequestError

_WAIT_SECONDS = 600
_MAX_PASTED_BYTES = 64 << 10
_DONE = b"sandboxd has the answer. Close this tab, and go back to the terminal.\n"


class Callback:
    """Listens on `port` of the loopback address or, if it is taken and not `fixed`, on any."""

    def __init__(self, port: int, *, fixed: bool) -> None:
        self._state = ""
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        callback = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                if not callback._is_answer(self.path):
                    return self.send_error(404)
                self.send_response(200)
                self.send_header("Content-Type", "text/plain")
                self.end_headers()
                self.wfile.write(_DONE)
                return callback._answers.put(self.path)

            def log_message(self, *_: Any) -> None:
                """The address holds the code."""

        try:
            self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        except OSError as error:
            if fixed:
                why = f"cannot listen on port {port}, which `oauth.redirect_uri` names"
                raise HostError(f"{why}: {error.strerror}") from None
            self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def expect(self, state: str) -> None:
        self._state = state

    async def wait(self, say: Callable[[str], None]) -> str:
        """The address that the authorisation server sent the browser to."""
        threading.Thread(target=self._read_pasted, args=[say], daemon=True).start()
        with anyio.move_on_after(_WAIT_SECONDS):
            while self._answers.empty():  # noqa: ASYNC110 (a waiting thread would block Ctrl-C)
                await anyio.sleep(0.05)
            return self._answers.get()
        raise RequestError("nobody finished the login in 10 minutes; run the command again")

    def _is_answer(self, url: str) -> bool:
        try:
            return bool(self._state) and parse_qs(urlsplit(url).query).get("state") == [self._state]
        except ValueError:
            return False

    def _read_pasted(self, say: Callable[[str], None]) -> None:
        # Unbuffered, since Python aborts at exit if a thread holds the lock of sys.stdin.
        with suppress(OSError), open(os.dup(0), "rb", buffering=0) as stdin:
            while line := stdin.readline(_MAX_PASTED_BYTES):
                text = line.decode("utf-8-sig", "replace").strip().strip("\"'<>")
                if self._is_answer(text):
                    return self._answers.put(text if "://" in text else f"http://{text}")
                if text:
                    say("That is not this login's address. Paste all of it, with `state=`.")
        return None
