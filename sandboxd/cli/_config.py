"""For the commands that read the config themselves."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sandboxd.places import Places

if TYPE_CHECKING:
    from sandboxd.policy.config import Config


def load_config(path: Path | None = None) -> "Config":
    from sandboxd.store import config_file
    from sandboxd.store.documents import read_text

    return (
        config_file.load(path, read_text(path)) if path else config_file.load(Places.find().config)
    )


def whereabouts(project: str | None) -> tuple[str, str]:
    """The home directory and the project, as the daemon would have them."""
    from sandboxd.client.requests import caller

    return str(Path.home().resolve()), os.path.realpath(caller(None, project).project or "/")
