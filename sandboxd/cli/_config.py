"""Loads the config, for the commands that read it without the daemon."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sandboxd.base.paths import Dirs

if TYPE_CHECKING:
    from sandboxd.config.config import Config


def load_config(path: Path | None = None) -> "Config":
    from sandboxd.config import loading
    from sandboxd.config.files import read_text

    return loading.load(path, read_text(path)) if path else loading.load(Dirs.find().config)


def home_and_project(project: str | None) -> tuple[str, str]:
    """The home directory and the project, as the daemon would have them."""
    from sandboxd.client.requests import caller

    return str(Path.home().resolve()), os.path.realpath(caller(None, project).project or "/")
