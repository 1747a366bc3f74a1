"""What ssh and gpg need besides an agent: the user's known hosts, settings and public keys."""

import glob
import os
import re
import shlex
import shutil
import stat
import subprocess
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache

from sandboxd.sandbox.mounts import harmless
from sandboxd.sandbox.mounts.runtimes import SYSTEM_PATH
from sandboxd.sandbox.mounts.stand_ins import OWN
from sandboxd.sandbox.mounts.tool_facts import from_home
from sandboxd.sandbox.mounts.user_files import UserFiles

SSH_SOCKET, SSH_SETTINGS = f"{OWN}/ssh-agent", "/etc/ssh"

# These say whom to reach and how to know them. The rest may hold secrets, or name the machine's.
_SSH_OPTIONS = (
    *("host", "match", "hostname", "user", "port", "hostkeyalias", "proxyjump", "proxycommand"),
    *("identitiesonly", "stricthostkeychecking", "checkhostip", "hashknownhosts", "addressfamily"),
    *("batchmode", "connecttimeout", "serveraliveinterval", "serveralivecountmax", "compression"),
    *("loglevel", "preferredauthentications", "ciphers", "macs", "kexalgorithms"),
    *("hostkeyalgorithms", "pubkeyacceptedalgorithms", "pubkeyacceptedkeytypes"),
    *("casignaturealgorithms", "canonicalizehostname", "canonicaldomains"),
)
_SSH_FILES = ("userknownhostsfile", "globalknownhostsfile", "certificatefile", "revokedhostkeys")
_GPG_FILES = ("pubring.kbx", "pubring.gpg", "public-keys.d/pubring.db", "trustdb.gpg")
_GPG_OPTIONS = re.compile(
    r"^(?:default-key|local-user|digest-algo|keyid-format|trust-model) .*", re.M
)
_MAX_DEPTH = 16


class SshSettings:
    """They go in /etc/ssh, where ssh finds them whatever the home directory is."""

    def __init__(self, files: UserFiles) -> None:
        self._files, self._own = files, f"{files.home}/.ssh"
        self.generated: dict[str, str] = {}
        hosts = (f"{self._own}/known_hosts", f"{SSH_SETTINGS}/ssh_known_hosts")
        lines = [
            *self._lines(f"{self._own}/config", self._own),
            "Match all",
            *self._lines(f"{SSH_SETTINGS}/ssh_config", SSH_SETTINGS),
        ]
        self.generated[f"{SSH_SETTINGS}/ssh_config"] = "".join(f"{line}\n" for line in lines)
        self.generated[hosts[1]] = "\n".join(files.read_public(path) or "" for path in hosts)

    def _lines(self, path: str, base: str, depth: int = 0) -> Iterator[str]:
        block = "Match all"
        for line in (self._files.read(path) or "").splitlines():
            if not (match := re.fullmatch(r"\s*(\w+)[\s=]++(.*?)((?<!\s)\s++#.*)?", line)):
                continue
            option, value = match[1].lower(), match[2]
            if option == "include" and depth < _MAX_DEPTH:
                for pattern in self._paths(value, base):
                    self._files.host_fs.stamp(os.path.dirname(pattern))
                    for included in sorted(glob.glob(pattern)):
                        yield from self._lines(included, base, depth + 1)
                        yield block
            elif option == "identityfile":  # with only the public half, ssh asks the agent
                for key in self._paths(value, base):
                    yield from self._copies(option, [f"{key.removesuffix('.pub')}.pub"])
            elif option in _SSH_FILES:
                yield from self._copies(option, self._paths(value, base))
            elif option in _SSH_OPTIONS and harmless.value("", line) is not None:
                yield f"{option} {value}"
                block = f"{option} {value}" if option in ("host", "match") else block
            elif option in ("host", "match"):
                yield (block := "Host !*")

    def _paths(self, value: str, base: str) -> list[str]:
        with suppress(ValueError):
            words = shlex.split(value.replace("%d", "~").replace("\0", ""))
            return [os.path.join(base, from_home(word, self._files.home)) for word in words]
        return []

    def _copies(self, option: str, paths: list[str]) -> Iterator[str]:
        if texts := [text for path in paths if (text := self._files.read_public(path))]:
            self.generated[name := f"{SSH_SETTINGS}/{len(self.generated)}"] = "\n".join(texts)
            yield f"{option} {name}"


def gpg_home(files: UserFiles, directory: str) -> tuple[str | None, dict[str, bytes]]:
    """The agent's restricted socket, which gives out no key, and the files that go with it."""
    stamp = tuple(files.host_fs.stamp(f"{directory}/{name}") for name in _GPG_FILES)
    named = _gpg(directory, stamp, "gpgconf", "--list-dirs", "agent-extra-socket")
    found = files.find(os.fsdecode(named).strip()) if named else None
    if not (found and found.info and stat.S_ISSOCK(found.info.st_mode)):
        return None, {}
    files.host_fs.stamp(found.path)
    options = _GPG_OPTIONS.findall(files.read(f"{directory}/gpg.conf") or "")
    return found.path, {
        "pubring.gpg": _gpg(directory, stamp, "gpg", "--batch", "--no-options", "--export"),
        "trustdb.gpg": os.fsencode(files.read(f"{directory}/trustdb.gpg") or ""),
        "gpg.conf": os.fsencode("\n".join([*options, "no-autostart\n"])),
    }


@lru_cache(maxsize=16)
def _gpg(directory: str, _stamp: Hashable, program: str, *arguments: str) -> bytes:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            [shutil.which(program, path=":".join(SYSTEM_PATH)) or os.devnull, *arguments],
            env={"GNUPGHOME": directory, "HOME": os.path.expanduser("~")},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=5,
        )
    return b""
