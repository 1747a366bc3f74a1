"""Pins each image name to the image ID that it first resolved to, until the user updates it."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

from sandboxd.base.database import Database
from sandboxd.base.errors import HostError
from sandboxd.base.paths import Dirs, shipped
from sandboxd.config.sections.daemon import DaemonSettings
from sandboxd.sandbox.container.engine import Engine

Progress = Callable[[str], None]

_MIGRATIONS = [["CREATE TABLE images (name TEXT PRIMARY KEY, id TEXT NOT NULL)"]]


def fixed(dirs: Dirs, name: str) -> str | None:
    """The id that `name` is fixed to. It asks no engine."""
    database = Database.open_to_read(dirs.state / "images.db", _MIGRATIONS)
    if database is None:
        return None
    with closing(database), database.reading() as sql:
        row = sql.execute("SELECT id FROM images WHERE name = ?", [_tagged(name)]).fetchone()
    return row[0] if row else None


def fix(dirs: Dirs, name: str, image_id: str, *, move: bool) -> None:
    dirs.create()
    database = Database.open(dirs.state / "images.db", _MIGRATIONS, durable=True)
    with closing(database), database.writing() as sql:
        conflict = "REPLACE" if move else "IGNORE"
        sql.execute(f"INSERT OR {conflict} INTO images VALUES (?, ?)", [_tagged(name), image_id])


def resolve(engine: Engine, dirs: Dirs, name: str) -> dict[str, Any]:
    """What the engine knows of the image that `name` is fixed to. It never pulls."""
    if not fixed(dirs, name):
        if not (first := engine.image(name)):
            fetch = "build" if _is_local(name) else f"pull {shlex.quote(name)}"
            raise HostError(
                f"the container engine has no image {name}, and a call pulls none; "
                f"run `sandboxd image {fetch}`"
            )
        fix(dirs, name, first["Id"], move=False)
    image_id = fixed(dirs, name) or ""
    if not (image := engine.image(image_id)):
        raise HostError(
            f"{name} is fixed to the image {short(image_id)}, which the container engine no longer "
            f"has; run `sandboxd image pull --update {shlex.quote(name)}`"
        )
    return image


def update(
    settings: DaemonSettings, dirs: Dirs, name: str, progress: Progress
) -> tuple[str | None, str]:
    """Fixes `name` to its newest image. Returns the old id and the new."""
    with closing(Engine.connect(settings)) as engine:
        image = engine.image(name)
        if not image or (image.get("RepoDigests") and not _is_local(name)):
            image = pull(engine, name, progress)
    old = fixed(dirs, name)
    fix(dirs, name, image["Id"], move=True)
    return old, image["Id"]


def pull(engine: Engine, name: str, progress: Progress) -> dict[str, Any]:
    if _is_local(name):
        raise HostError(f"{name} is in no registry; `sandboxd image build` builds it")
    with engine.explained(f"pull {name}"):
        _follow(engine.api.pull(name, stream=True, decode=True), f"pull {name}", progress)
        return dict(engine.api.inspect_image(name))


def build(
    engine: Engine, kind: str, tag: str, arguments: Mapping[str, str], progress: Progress
) -> str:
    """Builds one of the shipped images, and returns its id."""
    with engine.explained(f"build {tag}"):
        context = str(shipped("images") / kind)
        steps = engine.api.build(
            context, tag, buildargs=dict(arguments), rm=True, forcerm=True, decode=True
        )
        _follow(steps, f"build {tag}", progress)
        return str(engine.api.inspect_image(tag)["Id"])


def short(image_id: str) -> str:
    return image_id.removeprefix("sha256:")[:12]


def _follow(events: Iterable[Any], action: str, progress: Progress) -> None:
    """Passes on a build's lines, and each layer's progress in steps of a tenth."""
    shown: dict[str, str] = {}
    for event in events:
        if error := (event.get("errorDetail") or {}).get("message") or event.get("error"):
            raise HostError(f"the container engine could not {action}: {error}")
        layer, line = event.get("id", ""), event.get("stream") or event.get("status") or ""
        if total := (detail := event.get("progressDetail") or {}).get("total"):
            line += f" {10 * detail.get('current', 0) // total * 10}% of {total / 1e6:.1f} MB"
        if line.strip() and shown.get(layer) != line:
            shown[layer] = line
            progress(f"{layer}: {line}" if layer else line.rstrip())


def _is_local(name: str) -> bool:
    return name.startswith("localhost/")


def _tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
