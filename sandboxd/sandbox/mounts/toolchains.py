"""Works out the variables, installations, settings and caches that the caller's tools use."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from sandboxd.base import caller_environment
from sandboxd.base.pathnames import ancestors
from sandboxd.sandbox.mounts import harmless, python_sources
from sandboxd.sandbox.mounts.runtimes import Runtimes
from sandboxd.sandbox.mounts.tool_facts import Cache, SettingsFile, facts, from_home, locate
from sandboxd.sandbox.mounts.user_files import UserFiles, certificates, read_text

_PASSED = caller_environment.pattern(caller_environment.TOOLCHAINS)
_PACKAGES = (".whl", ".tar.gz", ".zip", ".html", ".metadata")
_MAX_NAMES = 1000
_WHY = "named by the caller's toolchain settings"


class Toolchains:
    def __init__(self, files: UserFiles, runtimes: Runtimes, sent: Mapping[str, str]) -> None:
        """Adds to the mount table what is shown as it is."""
        self._files, self._runtimes, self._home = files, runtimes, files.home
        passed = {name: harmless.value(name, text) for name, text in sent.items()}
        self.environment = {n: v for n, v in passed.items() if v is not None and _PASSED.match(n)}
        self.copies: dict[str, str] = {}  # what the tool finds in place of the user's files
        self.signposts: dict[str, str] = {}  # variables that lead tools here from another home
        self._variables = dict(self.environment)  # with those that settings files define
        self._trusted = list(self.environment.values())  # texts that only the user wrote
        self._add_managers()
        self._read_settings()
        self._add_named()
        # No link leads from one mount to another, and uv would warn of that.
        self.environment.setdefault("UV_LINK_MODE", "copy")
        roots = {*runtimes.roots, *runtimes.versions}
        if user_base := (runtimes.environment | self.environment).get("PYTHONUSERBASE"):
            files.show(f"{user_base}/lib", _WHY)
            roots.add(user_base)
        self.withheld = python_sources.show_editable(roots, files)
        self.caches = {name: self._cache_path(cache) for name, cache in facts().caches.items()}
        self._pin_caches()

    def directory(self, variable: str) -> str | None:
        return self._locate([f"${variable}"])

    def _locate(self, place: list[str]) -> str | None:
        return locate(place, self._variables, self._home)

    def _add_managers(self) -> None:
        for manager in facts().managers:
            root = self._locate(manager.root)
            if not root or not (found := self._files.find(root)):
                continue
            self._add_signpost(manager.root, root)
            if self._files.table.shows(found.path):
                self._files.table.links |= found.links
            else:
                self._files.host_fs.stamp(found.path)  # instead of looking for each missing part
                for part in (f"{root}/{name}" for name in manager.parts):
                    if os.path.exists(part):
                        self._files.show(part, "part of a version manager")
            if manager.versions:
                self._add_versions(found.path, manager.versions)

    def _add_signpost(self, place: list[str], path: str) -> None:
        if re.fullmatch(r"\$\w+", place[0]):
            self.signposts[place[0][1:]] = path

    def _add_versions(self, root: str, pattern: str) -> None:
        for version in sorted(glob.glob(pattern, root_dir=root))[:_MAX_NAMES]:
            path = f"{root}/{version}"
            self._files.host_fs.stamp(os.path.dirname(path))
            if os.path.islink(path):  # to an installation that the manager did not make
                self._runtimes.add_installation(path)
            elif os.path.isdir(path):
                self._runtimes.versions.add(path)

    def _read_settings(self) -> None:
        defined: dict[str, str] = {}
        above = list(self._files.above_project())
        for kind in facts().settings:
            paths = [f"{directory}/{name}" for directory in above for name in kind.above]
            for path in filter(None, [*paths, self._locate(kind.place)]):
                if (text := self._files.read(path)) is None:
                    continue
                is_users = not self._files.writable.may_have_written(os.path.realpath(path))
                if os.path.islink(path) and self._files.writable.may_have_written(path):
                    continue
                self.copies[path] = text = harmless.settings(text, kind.format, kind.keep)
                if path not in paths:
                    self._add_signpost(kind.place, path)
                if is_users:  # a path that a tool may have written there opens nothing
                    defined |= dict(_definitions(kind, text))
                    self._trusted.append(text)
        self._variables = defined | self._variables

    def _add_named(self) -> None:
        def paths(kind: str) -> Iterator[str]:
            return self._paths(facts().variables[kind])

        for path in paths("installations"):
            self._runtimes.add_installation(path)
        for path in paths("programs"):
            self._runtimes.add_program(path)
        for path in paths("libraries"):
            self._files.show(path.removesuffix("/*"), _WHY)
        for path in self._paths(["PYTHONPATH"]):
            python_sources.show_importable(path, self._files)
        for path in filter(os.path.isdir, paths("wheelhouses")):
            if all(name.endswith(_PACKAGES) for name in self._files.host_fs.listing(path)):
                self._files.show(path, _WHY)
        # A registry or a mirror on the disk.
        for text in self._trusted:
            for path in re.findall(r"""\bfile://(/[^\s"',|<\0]+)""", text):
                self._files.show(unquote(path).replace("%00", ""), _WHY)
        for path in self._paths(list(caller_environment.CERTIFICATES)):
            self._add_certificates(path)

    def _paths(self, variables: list[str]) -> Iterator[str]:
        for variable in variables:
            value = self._variables.get(variable, "")
            words = value.split(":") if os.path.exists(value) else re.split(r"[:,\s]", value)
            paths = (from_home(word, self._home) for word in words)
            yield from (os.path.normpath(path) for path in paths if path.startswith("/"))

    def _add_certificates(self, path: str) -> None:
        """A key may lie in the same file or directory, so only certificates are taken."""
        if not (found := self._files.find(path)):
            return
        if self._files.table.shows(found.path):
            self._files.table.links |= found.links
        elif os.path.isdir(found.path):
            for name in self._files.host_fs.listing(found.path, _MAX_NAMES):
                text = read_text(os.path.realpath(f"{path}/{name}")) or ""
                if re.fullmatch(r"[0-9a-f]{8}\.\d+|.*\.(pem|crt)", name) and certificates(text):
                    self.copies[f"{path}/{name}"] = certificates(text)
        elif (text := self._files.read(path) or "") and "PRIVATE KEY" in text:
            self.copies[path] = certificates(text)
        elif "CERTIFICATE" in text:
            self._files.show(path, _WHY)

    def _cache_path(self, cache: Cache) -> str | None:
        if path := self._locate(cache.place):
            return path
        usual, project = self._locate(cache.same_disk), self._files.profile.project
        if not usual or not project or _disk(usual) == _disk(project):
            return usual
        tops = (d for d in ancestors(project) if _disk(d) == _disk(project))
        writable = [directory for directory in tops if os.access(directory, os.W_OK)]
        return f"{writable[-1]}/{cache.other_disk}" if writable else None

    def _pin_caches(self) -> None:
        for kind in (kind for kind in facts().settings if kind.pins):
            path, cache = self._locate(kind.place), self.caches[kind.pins["cache"]]
            if path and cache and not _setting(kind.pins["name"], self.copies.get(path, "")):
                self.copies[path] = (
                    f"{self.copies.get(path, '')}{kind.pins['line'].format(cache)}\n"
                )


def _definitions(kind: SettingsFile, text: str) -> Iterator[tuple[str, str]]:
    for variable, name in kind.defines.items():
        if found := _setting(name, text):
            yield variable, found


def _setting(name: str, text: str) -> str | None:
    """In any of the formats. A value may be a list, or go on in indented lines."""
    spelling = re.escape(name).replace(r"\-", "[-_]")
    match = re.search(rf"(?:^[ \t]*|<){spelling}(?:[ \t]*[=:]|>)((?:[^\n<]|\n[ \t])*)", text, re.M)
    return re.sub(r"""[\["'\]\0]""", "", match[1]).strip() if match else None


def _disk(path: str) -> int:
    return os.stat(next(filter(os.path.exists, (path, *ancestors(path), "/")))).st_dev
