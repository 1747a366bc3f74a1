"""The exporter. It reads its settings as one line, and ends soon after its input does."""

import fcntl
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sandboxd.base.errors import HostError, SandboxdError
from sandboxd.config.sections.export import ExportSettings
from sandboxd.config.system_config import NO_SDK, has_sdk
from sandboxd.export import events
from sandboxd.export.cursor import Cursor, Stream, delivered, streams
from sandboxd.export.ocsf import OcsfFile
from sandboxd.export.transport import TooLargeError

log = logging.getLogger("sandboxd.export")

_LAST_SECONDS = 2
_MAX_PAUSE_SECONDS = 60
Send = Callable[[list[events.Exported]], None]


def deliver(stream: Stream, record: Path, make: Callable[[], Send], stop: threading.Event) -> None:
    """The cursor moves only after the far side has acknowledged, so a kill repeats events."""
    cursor, send, limit = stream.load(), None, events.BATCH
    pause = interval = stream.settings.interval
    while True:
        is_last = stop.is_set()
        try:
            send = send or make()
            while True:
                batch = events.after(
                    record, cursor, arguments=stream.settings.arguments, limit=limit
                )
                send(batch)
                if not batch:
                    break
                stream.save(cursor := Cursor(batch[-1].sequence, batch[-1].hash))
                if not is_last and events.newest(record) - cursor.sequence < limit:
                    break  # what is left can wait, and makes a fuller batch
            if cursor.error:
                stream.save(cursor := replace(cursor, error=None))
            pause = interval
        except (SandboxdError, OSError) as error:
            if isinstance(error, TooLargeError) and limit > 1:
                limit //= 2
                continue
            if cursor.error is None:
                log.warning("%s are kept until they can be sent: %s", stream.signal, error)
            if cursor.error != str(error):
                with suppress(HostError):
                    stream.save(cursor := replace(cursor, error=str(error)))
            pause = max(interval, min(2 * pause, 12 * interval, _MAX_PAUSE_SECONDS))
        if is_last:
            return
        stop.wait(pause)


def _sink(stream: Stream, record: Path, hashes: Mapping[str, str], every: list[Stream]) -> Send:
    if stream.signal == "ocsf":
        return OcsfFile(stream.target).send
    if not has_sdk():
        raise HostError(NO_SDK)
    from sandboxd.export import otlp

    def backlog() -> int:
        done = delivered(every)
        return 0 if done is None else max(events.newest(record) - done, 0)

    if stream.signal == "metrics":
        return otlp.Metrics(stream, record, hashes, backlog).send
    return (otlp.Logs if stream.signal == "events" else otlp.Traces)(stream, record).send


def main() -> None:
    os.nice(10)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # the daemon still has calls to end and record
    logging.basicConfig(format="sandboxd export: %(message)s")
    if not (line := sys.stdin.readline()):
        return
    given = json.loads(line)
    record = Path(given["record"])
    every = streams(record.parent, [*map(ExportSettings.model_validate, given["destinations"])])
    (record.parent / "export").mkdir(0o700, exist_ok=True)
    with open(record.parent / "export/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a killed daemon's exporter may still be finishing
        stop = threading.Event()

        def run(stream: Stream) -> None:
            try:
                deliver(stream, record, lambda: _sink(stream, record, given["hashes"], every), stop)
            except Exception:
                log.exception("the export of %s failed", stream.signal)
                os._exit(1)  # the daemon starts another

        threads = [threading.Thread(target=run, args=(one,), daemon=True) for one in every]
        for thread in threads:
            thread.start()
        sys.stdin.read()
        stop.set()
        deadline = time.monotonic() + _LAST_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        os._exit(0)


if __name__ == "__main__":
    main()
