"""`sandboxd image`."""

from contextlib import closing
from enum import StrEnum
from typing import Annotated

import typer

from sandboxd.base.errors import RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli._config import load_config
from sandboxd.cli._options import Json, list_by_default, repeatable
from sandboxd.cli._output import print_json, print_progress, print_table

app = typer.Typer(help="List, build and pull the container back end's images.")


class Kind(StrEnum):
    PYTHON = "python"
    NODE = "node"


def list_(as_json: Json = False) -> None:
    """List the profiles' images, and whether the engine has them."""
    from sandboxd.sandbox.container import images
    from sandboxd.sandbox.container.engine import Engine

    dirs, config, rows = Dirs.find(), load_config(), []
    for name, profiles in config.profiles_by_image().items():
        fixed = images.fixed(dirs, name)
        with closing(Engine.connect(config.daemon)) as engine:
            present = engine.image(fixed or name) is not None
        rows.append((name, fixed, present, profiles))
    if as_json:
        keys = ("image", "fixed_to", "present", "profiles")
        print_json([dict(zip(keys, row, strict=True)) for row in rows])
        return
    print_table(
        ["IMAGE", "FIXED TO", "PRESENT", "PROFILES"],
        (
            [name, fixed and images.short(fixed), "yes" if present else "no", ", ".join(profiles)]
            for name, fixed, present, profiles in rows
        ),
    )


list_by_default(app, list_)


@app.command()
def build(
    kind: Annotated[Kind, typer.Argument(help="What to build.")] = Kind.PYTHON,
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="What to build on.")] = None,
    package: Annotated[
        list[str] | None, repeatable("NAME", "Install this with pip or npm.")
    ] = None,
    tag: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Its name. By default localhost/sandboxd-KIND."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Build a Python or Node image for tools, and fix its name to the result."""
    from sandboxd.sandbox.container import images
    from sandboxd.sandbox.container.engine import Engine

    dirs = Dirs.find()
    given = {"BASE": base, "PACKAGES": " ".join(package or ())}
    arguments = {name: value for name, value in given.items() if value}
    with closing(Engine.connect(load_config().daemon)) as engine:
        tag = tag or f"localhost/sandboxd-{kind}"
        image_id = images.build(engine, kind, tag, arguments, print_progress)
    images.fix(dirs, tag, image_id, move=True)
    said = f'Built {images.short(image_id)}. In a profile: backend = "container", image = "{tag}"'
    print_json({"image": tag, "fixed_to": image_id}) if as_json else print(said)


@app.command()
def pull(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[IMAGE]...", help="By default, every profile's image."),
    ] = None,
    update: Annotated[
        bool,
        typer.Option("--update", help="Move a name that is already fixed to its newest image."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Pull the images that are missing, and fix each name to its image."""
    from sandboxd.sandbox.container import images
    from sandboxd.sandbox.container.engine import Engine

    dirs, config, fixed = Dirs.find(), load_config(), []
    if not (names := names or list(config.profiles_by_image())):
        raise RequestError("no profile has an image; name the image to pull")
    with closing(Engine.connect(config.daemon)) as engine:
        for name in names:
            if update:
                images.update(config.daemon, dirs, name, print_progress)
            elif not engine.image(images.fixed(dirs, name) or name):
                images.pull(engine, name, print_progress)
            image_id = images.resolve(engine, dirs, name)["Id"]
            fixed.append({"image": name, "fixed_to": image_id})
            if not as_json:
                print(f"{name} is fixed to {images.short(image_id)}")
    if as_json:
        print_json(fixed)
