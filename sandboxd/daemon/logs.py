"""The log: one JSON object a line, on standard error."""

import fcntl
import json
import logging
import os
import shutil
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import grpc

from sandboxd.base.events import LOG

MAX_FILE_BYTES = 8 << 20
_RETRY_BYTES = 1 << 20

_encode = json.JSONEncoder(separators=(",", ":")).encode
_SYSLOG_PRIORITY = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _Formatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        stream = os.fstat(sys.stderr.fileno())
        self._journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None) or {
            "event": "message",
            "source": record.name,
            "message": record.getMessage(),
        }
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **fields,
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        # The journal takes this prefix off, and keeps it as the entry's priority.
        prefix = f"<{_SYSLOG_PRIORITY.get(record.levelno, 2)}>" if self._journal else ""
        return prefix + _encode(line)


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a caller leaves just as its reply is sent, which is no fault."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def start() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # a full disk loses lines, and nothing else
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)
    LOG.setLevel(logging.INFO)


class Rotation:
    """If the log goes to `path` and has grown large, starts it anew and keeps one old file."""

    def __init__(self, path: Path) -> None:
        self._path, self._limit = path, MAX_FILE_BYTES

    def check(self) -> None:
        path, draft = self._path, Path(f"{self._path}.new")
        with suppress(OSError):
            stream = os.fstat(sys.stderr.fileno())
            if stream.st_size <= self._limit or not os.path.samestat(stream, path.stat()):
                return
            self._limit = stream.st_size + _RETRY_BYTES  # or a full disk is filled every second
            try:
                shutil.copy(path, draft)
                draft.replace(f"{path}.1")
            finally:
                draft.unlink(missing_ok=True)
            # In place, since the launcher and the shims write to it through descriptors too.
            fcntl.fcntl(sys.stderr, fcntl.F_SETFL, os.O_APPEND)
            os.truncate(path, 0)
            self._limit = MAX_FILE_BYTES
