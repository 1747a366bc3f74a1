"""Finds the servers that the user's hosts still run with all the user's rights."""

from dataclasses import dataclass
from pathlib import Path

from sandboxd.admin.importing import hosts
from sandboxd.admin.importing.disabled import DisabledServers
from sandboxd.admin.importing.host_config import HostConfig
from sandboxd.base.errors import ConfigError


@dataclass(frozen=True)
class Finding:
    host: str
    path: Path
    servers: tuple[str, ...]
    problem: str | None = None  # why the file cannot be read


def unsandboxed(home: Path, project: Path | None) -> list[Finding]:
    findings = []
    for path in hosts.find(home, project):
        title = hosts.identify(path, home)[0].title
        try:
            disabled = DisabledServers(file := HostConfig(path, home), home)
            names = tuple(
                one.name for one in file.entries.values() if not disabled.skip_reason(one)
            )
        except ConfigError as error:
            findings.append(Finding(title, path, (), str(error)))
            continue
        if names:
            findings.append(Finding(title, path, names))
    return findings
