"""Reads the recipes: the built-in ones, the administrator's and the user's."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, RootModel, model_validator

from sandboxd.base.errors import ConfigError, os_error_as
from sandboxd.config.document import Document
from sandboxd.config.files import read_document
from sandboxd.config.sections.fields import SettingError, Settings, matching
from sandboxd.config.sections.profiles import ProfileSettings
from sandboxd.config.sections.secrets import AbsolutePath, VariableName
from sandboxd.config.sections.servers import ServerSettings
from sandboxd.config.system_config import SystemConfig

SYSTEM_RECIPES = SystemConfig(Path("/etc/sandboxd/recipes"))


class Recipe(Settings):
    """What is known about one server. docs/recipes.md is made from these descriptions."""

    names: list[str] = Field(
        min_length=1, description="Its packages, programs, modules and images, without a version."
    )
    profile: dict[str, Any] = Field(default={}, description="Keys to propose for its profile.")
    server: dict[str, Any] = Field(
        default={}, description="Keys to propose for its `[servers]` table, such as `lifetime`."
    )
    tokens: list[str] = Field(
        default=[],
        description="The secrets that go only to the profile's hosts. One in the option "
        "`--api-key` is called `API_KEY`, and one after `Bearer` is `TOKEN`.",
    )
    real_tokens: list[str] = Field(
        default=[], description="The secrets whose real value it needs, as it puts them in a body."
    )
    host_settings: list[str] = Field(
        default=[],
        description="Variables and options that name a hostname or URL to use in place of the "
        "profile's `network`.",
    )
    read_only: list[str] = Field(
        default=[], description="Tools to label `read_only`, by name or by a pattern with `*`."
    )
    paths: Literal["read", "write"] | None = Field(
        default=None, description="The grant for every path among its arguments."
    )
    fallback: str | None = Field(default=None, description="The path to grant if they name none.")
    file: VariableName | None = Field(
        default=None, description="A variable that names a file which it rewrites."
    )
    default_file: str = Field(default="data", description="That file in `/state`, if it is unset.")
    flags: list[str] = Field(default=[], description="Arguments that it needs in a sandbox.")
    if_present: dict[AbsolutePath, list[VariableName]] = Field(
        default={},
        description="Paths to grant for reading if they exist, with the variables to set to each.",
    )
    env: dict[VariableName, str] = Field(
        default={}, description="At each start: variables to set, unless the config does."
    )
    path_arguments: list[str] | None = Field(
        default=None,
        description="At each call, with `ask_paths`: the only arguments that name local paths. By "
        "default they are recognised by their names and values.",
    )
    output_arguments: list[str] = Field(
        default=[],
        description="At each call: those that name a file to write, even in a read-only tool.",
    )
    outputs: list[Annotated[str, matching(r"(?!\.\.?$)[^/\0]+", "must be one name")]] = Field(
        default=[],
        description="At each call: directories in the project that it writes to unasked.",
    )
    saves_before_reply: bool = Field(default=False, description="The default of that server key.")
    rereads_files: bool = Field(default=False, description="The default of that server key.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.fallback and not self.paths:
            raise SettingError(("fallback",), "needs `paths`")
        for key in {"command", "args", "url", "profile"} & self.server.keys():
            raise SettingError(("server", key), "is not for a recipe to set")
        if self.tokens and "*" in self.profile.get("network", ()):
            raise SettingError(("tokens",), "could be sent to anyone, as `network` has `*`")
        return self


class _Recipes(RootModel[dict[str, Recipe]]):
    pass


class _Proposed(Settings):
    profile: ProfileSettings
    server: ServerSettings


class _Proposals(RootModel[dict[str, _Proposed]]):
    pass


@cache
def built_in() -> dict[str, Recipe]:
    """By their titles."""
    text = resources.files(__package__).joinpath("recipes.toml").read_text("utf-8")
    return Document(text, "recipes.toml").validate(_Recipes).root


def by_name(config_dir: Path) -> Mapping[str, Recipe]:
    """As the files are now. The user's win, and then the administrator's. Raises ConfigError."""
    directory, own = config_dir / "recipes", []
    with os_error_as(ConfigError, f"{directory}: cannot be read"), suppress(FileNotFoundError):
        names = sorted(n for n in os.listdir(directory) if n.endswith(".toml") and n[0] != ".")
        own = [directory / name for name in names]
    return _read(tuple((path, _stamp(path)) for path in own), SYSTEM_RECIPES.stamp())


def checked(document: Document) -> dict[str, Recipe]:
    """Also checks the keys that they propose. Raises ConfigError."""
    recipes = document.validate(_Recipes).root
    proposed = {title: {"profile": r.profile, "server": r.server} for title, r in recipes.items()}
    document.validate(_Proposals, proposed)
    return recipes


def _stamp(path: Path) -> Hashable:
    with os_error_as(ConfigError, f"{path}: cannot be read"):
        return (status := path.stat()).st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=1)
def _read(own: tuple[tuple[Path, Hashable], ...], _system_stamp: Hashable) -> dict[str, Recipe]:
    documents = [*SYSTEM_RECIPES.documents(), *(read_document(path) for path, _ in own)]
    files = [built_in(), *map(checked, documents)]
    return {name: one for recipes in files for one in recipes.values() for name in one.names}
