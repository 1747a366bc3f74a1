"""Finds the servers that the user's hosts still run with all the user's rights."""

from dataclasses import dataclass
from pathlib import Path

from sandboxd.errors import ConfigError
from sandboxd.importing import hosts
from sandboxd.importing.host_file import HostFile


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
            entries = HostFile(path, home).entries.values()
        except ConfigError as error:
            findings.append(Finding(title, path, (), str(error)))
            continue
        if names := tuple(entry.name for entry in entries if not entry.exemption):
            findings.append(Finding(title, path, names))
    return findings
