"""Recognises a well-known server from its command line. recipes.toml says what is known of each."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from sandboxd.base.errors import RequestError
from sandboxd.servers.packages.command_line import recognise
from sandboxd.servers.packages.runners import UvEnvironment
from sandboxd.servers.recipe_files import Recipe

# Programs that run another one, and the words that come before its name.
_LAUNCHER = re.compile(
    r"python[\d.]*|node(js)?|bunx?|pnpx|env|(uv|pipx|poetry) run|(pnpm|yarn) dlx|npm exec"
)
_SWITCHES = {"--", "-m", "-u", "-B", "-I", "-y", "--yes", "-q", "--quiet", "--frozen", "--no-sync"}
_VALUED = {"--directory", "--project", "--with", "--python", "--spec"}


def program_name(argv: tuple[str, ...]) -> str:
    """The package, module or program that a command runs."""
    return _program(argv)[0] if argv[0] else ""


def locate(
    recipes: Mapping[str, Recipe], argv: Sequence[str], image: str | None = None
) -> tuple[Recipe | None, int]:
    """The recipe, and the index of the word that names the server. Its arguments follow that.

    `argv` starts with "" for an image's entry point.
    """
    if argv and argv[0]:
        name, position = _program(tuple(argv))
        recipe = recipes.get(name)
        return recipe, position if recipe else 0
    repository = "/" + re.sub(r"(:[^/]*)?(@.*)?$", "", image or "", count=1)
    return next((r for name, r in recipes.items() if repository.endswith(f"/{name}")), None), 0


@lru_cache(maxsize=256)
def _program(argv: tuple[str, ...]) -> tuple[str, int]:
    """The name of the package, module or program that the command runs, and its index."""
    try:
        runner = recognise(argv)
    except RequestError:
        return "", 0
    if runner and not isinstance(runner, UvEnvironment):
        name = runner.command or _without_version(runner.packages[0])
        return name, len(argv) - len(runner.arguments) - 1
    if runner and runner.command.startswith("python") and runner.arguments[:1] == ("-m",):
        return "".join(runner.arguments[1:2]), len(argv) - len(runner.arguments) + 1
    launcher, position = os.path.basename(argv[0]), 1
    while position < len(argv):
        word = argv[position]
        if word in _VALUED:
            position += 1
        elif _LAUNCHER.fullmatch(f"{launcher} {word}"):
            launcher += f" {word}"
        elif word not in _SWITCHES and not re.match(r"(--[\w-]+|\w+)=", word):
            if word.startswith("-") or not _LAUNCHER.fullmatch(launcher):
                break
            name, offset = _program(argv[position:])
            return name, position + offset
        position += 1
    if package := re.fullmatch(r".*\bnode_modules/((?:@[^/]+/)?[^/.][^/]*)/.*", argv[0]):
        return package[1], 0
    return _without_version(argv[0] if argv[0][:1] == "@" else os.path.basename(argv[0])), 0


def _without_version(package: str) -> str:
    """`name@npm:other` and `name@https://...` are other packages, so they keep their suffix."""
    return re.sub(r"(?<=\w)(@|[=<>~]=)[\w.^~*+-]*$", "", package)
