"""Small JSON files in the state directory, which the daemon and the command line share."""

import json
from pathlib import Path

from sandboxd.base.errors import HostError
from sandboxd.call.connection import Json
from sandboxd.config.files import write_text

_FORMAT = 1


def read(path: Path) -> Json | None:
    """None if it is missing or damaged. Raises HostError if a newer sandboxd wrote it."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    except OSError as error:
        raise HostError(f"cannot read {path}: {error.strerror}") from error
    match record:
        case {"format": int(version)} if version > _FORMAT:
            raise HostError(f"{path} was written by a newer sandboxd; upgrade sandboxd")
        case {"format": int()}:
            return dict(record)
    return None


def write(path: Path, record: Json) -> None:
    write_text(path, json.dumps({"format": _FORMAT, **record}))
