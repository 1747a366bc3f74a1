"""Writes a named event, with its fields, to the log."""

import logging

LOG = logging.getLogger("sandboxd")


def event(name: str, level: int = logging.INFO, /, **fields: object) -> None:
    record = logging.LogRecord(LOG.name, level, "", 0, name, None, None)
    record.fields = {"event": name, **fields}
    LOG.handle(record)
