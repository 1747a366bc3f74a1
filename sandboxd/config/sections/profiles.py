"""The `[profiles.NAME]` section, and the effective profile that follows from it."""

import re
from collections.abc import Mapping
from itertools import filterfalse
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema

from sandboxd.base.pathnames import is_within
from sandboxd.config.paths import ConfigPath, PathOrPattern, PathVariables, is_pattern
from sandboxd.config.sections import environment
from sandboxd.config.sections.environment import Environment
from sandboxd.config.sections.fields import SettingError, Settings, Text, matching, one_of
from sandboxd.config.sections.limits import LimitSettings
from sandboxd.config.sections.network import NetworkSettings
from sandboxd.policy.profile import PATH_LISTS, Limits, Profile
from sandboxd.policy.syscalls import ESSENTIAL, SYSCALL_NAMES


def _check_deniable(name: str) -> str:
    if name in ESSENTIAL:
        raise ValueError(f"{name!r} cannot be denied: no sandbox can start without it")
    return name


def _ports(value: object) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(?:(\d{1,5})\s*:\s*)?(\d{1,5})\s*", str(value), re.ASCII)
    if not found or not all(0 < int(port) < 65536 for port in filter(None, found.groups())):
        raise ValueError(
            f'{value!r} is not a port; write 3000, or "8080:3000" for port 3000 inside as 8080 on '
            "this machine's loopback"
        )
    return int(found[1] or found[2]), int(found[2])


_Ports = Annotated[
    tuple[int, int],
    PlainValidator(_ports),
    WithJsonSchema({"type": ["string", "integer"], "x-kind": "port"}),
]
ProfileName = Annotated[
    str,
    matching(r"\w[\w.-]{0,63}", "a profile's name is up to 64 letters, digits, '_', '.' and '-'"),
]
_Syscall = Annotated[str, one_of("syscall", SYSCALL_NAMES)]


class SyscallSettings(Settings):
    allow: list[_Syscall] = Field(
        default=[], description="Syscalls to allow besides the standard list."
    )
    deny: list[Annotated[_Syscall, AfterValidator(_check_deniable)]] = Field(
        default=[], description="Syscalls to refuse. This wins over `allow`."
    )


class ProfileSettings(NetworkSettings):
    """One layer of a profile, or all of them merged."""

    extends: str = Field(default="default", description="The profile that this one starts from.")
    backend: Literal["process", "container", "landlock"] = Field(
        default="process",
        description='What kind of sandbox is built. "process" becomes "landlock" where '
        "namespaces are refused.",
    )
    image: Annotated[Text, Field(min_length=1)] | None = Field(
        default=None, description="The image, which the container back end needs."
    )
    read: list[ConfigPath] = Field(
        default=[], description="Files and directories that can be read."
    )
    also_read: list[ConfigPath] = Field(
        default=[],
        description="Like `read`, but a `write` or `overlay` around one still holds there.",
    )
    write: list[ConfigPath] = Field(
        default=[], description="Files and directories that can be read and changed."
    )
    overlay: list[ConfigPath] = Field(
        default=[],
        description="Directories that look writable. Writes are held back as a change set.",
    )
    inputs: list[ConfigPath] = Field(
        default=[],
        description="Directories from which a sandboxed function may be handed single files, "
        "read-only. They are not themselves readable.",
    )
    deny_paths: list[PathOrPattern] = Field(
        default=[],
        description="Paths and gitignore-style patterns that stay hidden, whatever is granted.",
    )
    workdir: ConfigPath = Field(
        default="/scratch", description="The working directory. Naming it does not grant it."
    )
    env: Environment = Field(
        default={}, description="Environment variables. In a value, only `{project}` is filled in."
    )
    toolchains: bool = Field(
        default=False,
        description="Give the tool the caller's programs, their settings and caches, and a private "
        "home directory at the real path.",
    )
    git_identity: bool = Field(
        default=False, description="Apply the user's git settings, without their credentials."
    )
    cache: bool = Field(
        default=False, description="Provide a private cache directory that lasts between calls."
    )
    repository: bool = Field(
        default=False,
        description="Extend a grant of `{project}` to the git repository that it is part of.",
    )
    ssh_agent: bool = Field(
        default=False,
        description="Let the tool log in and sign with the keys in the caller's SSH agent.",
    )
    gpg_agent: bool = Field(
        default=False,
        description="Let the tool sign and decrypt with the keys of the user's GnuPG agent.",
    )
    write_auto_run: bool = Field(
        default=False,
        description="Under `write`, let tools change files that git, shells, editors and MCP "
        "hosts run on their own. A tool can then run code outside the sandbox.",
    )
    show_secrets: bool = Field(
        default=False,
        description="Do not hide `.env` files, private keys and the like in the project and in "
        "granted repositories.",
    )
    publish: list[_Ports] = Field(
        default=[],
        max_length=256,
        description="TCP ports inside that this machine can reach on its loopback, as `3000` or "
        'as `"8080:3000"` for port 3000 inside.',
    )
    syscalls: SyscallSettings = Field(
        default_factory=SyscallSettings, description="Changes to the syscall filter."
    )
    limits: LimitSettings = Field(
        default_factory=LimitSettings, description="What one call may use."
    )

    def check_backend(self, last: Mapping[str, Any]) -> None:
        """Checks `backend` against `image`. An image below the top layer, `last`, is ignored."""
        if self.backend == "container" and not self.image:
            raise SettingError(("backend",), 'a container needs an image; add image = "NAME:TAG"')
        if self.backend != "container" and "image" in last:
            raise SettingError(("image",), 'has no effect without backend = "container"')

    def effective(self, name: str, variables: PathVariables) -> Profile:
        paths: dict[str, Any] = {
            key: tuple(
                dict.fromkeys(map(variables.path, filterfalse(is_pattern, getattr(self, key))))
            )
            for key in PATH_LISTS
        }
        wider = (*paths["write"], *paths["overlay"])
        also = map(variables.path, self.also_read)
        also_read = [path for path in also if not any(is_within(path, tree) for tree in wider)]
        paths["read"] = tuple(dict.fromkeys([*paths["read"], *also_read]))
        return Profile(
            name=name,
            limits=Limits(**dict(self.limits)),
            backend=self.backend,
            image=self.image if self.backend == "container" else None,
            **paths,
            deny_patterns=tuple(map(variables.pattern, filter(is_pattern, self.deny_paths))),
            workdir=variables.path(self.workdir),
            env=environment.fill(self.env, variables),
            network=self.network_policy(self.limits.net_sent),
            publish=tuple(dict(self.publish).items()),
            allow_syscalls=frozenset(self.syscalls.allow) - frozenset(self.syscalls.deny),
            deny_syscalls=frozenset(self.syscalls.deny),
            toolchains=self.toolchains,
            git_identity=self.git_identity,
            cache=self.cache,
            repository=self.repository,
            ssh_agent=self.ssh_agent,
            gpg_agent=self.gpg_agent,
            write_auto_run=self.write_auto_run,
            show_secrets=self.show_secrets,
            # Last, because only now is it known whether anything above asked for the project.
            project=variables.use_project() if variables.used_project else None,
        )
