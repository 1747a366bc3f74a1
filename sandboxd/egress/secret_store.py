"""Fetches the values of secrets. No message here may contain one."""

import math
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import anyio
from cachetools import TTLCache

from sandboxd.base.errors import HostError
from sandboxd.policy.secrets import Secret

MAX_VALUE_BYTES = 64 * 1024
COMMAND_SECONDS = 60
# A password manager is slow and may prompt. Every other source is read each time it is used.
COMMAND_CACHE_SECONDS = 300


class SecretStore:
    def __init__(self, used: set[bytes]) -> None:
        self.used = used  # every value so far, as one that was replaced may still be valid
        self.latest: dict[Secret, bytes] = {}
        self.sent: dict[str, str] = {}  # by callers, for the variables that the daemon lacks
        self._outputs = TTLCache[tuple[str, ...], bytes](math.inf, COMMAND_CACHE_SECONDS)
        self._running: defaultdict[tuple[str, ...], anyio.Lock] = defaultdict(anyio.Lock)

    async def value(self, secret: Secret) -> bytes:
        """Reads a secret's current value. Raises HostError."""
        try:
            is_command = secret.source == "command"
            raw = await self._output(secret.reference) if is_command else _read(secret, self.sent)
            self.latest[secret] = _checked(secret, raw)
            self.used.add(self.latest[secret])
            return self.latest[secret]
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            source = f"{secret.source} {secret.reference[0]}"
            raise HostError(f"secret {secret.name} ({source}): {cause}") from None

    async def _output(self, command: tuple[str, ...]) -> bytes:
        async with self._running[command]:
            if (output := self._outputs.get(command)) is None:
                output = await anyio.to_thread.run_sync(_run, command, abandon_on_cancel=True)
                self._outputs[command] = output
            return output


def _read(secret: Secret, sent: dict[str, str]) -> bytes:
    (name,) = secret.reference
    if secret.source == "env":
        if (value := os.environ.get(name, sent.get(name))) is None:
            raise ValueError("the daemon was started without that variable")
        return os.fsencode(value)
    if secret.source == "credential":
        if "CREDENTIALS_DIRECTORY" not in os.environ:
            raise ValueError("systemd gave the daemon no credentials; add LoadCredential=")
        name = os.path.join(os.environ["CREDENTIALS_DIRECTORY"], name)
    path = Path(name).expanduser()
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        return file.read(MAX_VALUE_BYTES + 1)


def _run(command: tuple[str, ...]) -> bytes:
    try:
        done = subprocess.run(
            [os.path.expanduser(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it did not finish in {COMMAND_SECONDS} s") from None
    if done.returncode:
        raise ValueError(f"it exited with status {done.returncode}; run it yourself to see why")
    return done.stdout


def _checked(secret: Secret, raw: bytes) -> bytes:
    if len(raw) > MAX_VALUE_BYTES:
        raise ValueError(f"its value is longer than {MAX_VALUE_BYTES} bytes")
    try:
        value = raw.decode("utf-8-sig").strip().encode()
    except UnicodeError:
        raise ValueError("its value is not UTF-8 text") from None
    if not value:
        raise ValueError("its value is empty")
    if b"\0" in value or (not secret.is_exposed and re.search(rb"[\x00-\x1f\x7f]", value)):
        raise ValueError("its value has a line break or a control character inside it")
    return value
