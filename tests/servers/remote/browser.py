"""Runs `sandboxd login`, and plays the user's browser."""

import subprocess
from http.cookiejar import CookieJar
from urllib.error import HTTPError
from urllib.request import HTTPCookieProcessor, HTTPRedirectHandler, build_opener

from tests.support.daemon import BIN


class _OnAnotherMachine(HTTPRedirectHandler):
    def redirect_request(self, request, body, code, message, headers, url):
        if "code=" not in url:
            return super().redirect_request(request, body, code, message, headers, url)
        return None


def log_in(daemon, *args, paste=False, env=None):
    """The finished process. Its `page` is the address that the user was told to open."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, page, before = [BIN / "sandboxd", "login", *args], None, ""
    with subprocess.Popen(command, env=daemon.env | (env or {}), text=True, **pipes) as process:
        try:
            while (line := process.stderr.readline()) and not line.startswith("  http"):
                before += line
            pasted = ""
            if page := line.strip():
                handlers = [HTTPCookieProcessor(CookieJar()), *[_OnAnotherMachine] * paste]
                try:
                    build_opener(*handlers).open(page).close()
                except HTTPError as stop:
                    assert "Location" in stop.headers, stop.read()  # noqa: PT017
                    pasted = f"half of it\n  {stop.headers['Location']} \r\n"
            stdout, stderr = process.communicate(pasted, 60)
        finally:
            process.kill()
    done = subprocess.CompletedProcess(command, process.returncode, stdout, before + stderr)
    done.page = page
    return done
