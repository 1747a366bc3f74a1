"""The user's git settings, as a sandbox gets them.

Each config file is copied without its credentials, so git inside decides the conditions itself.
What would change a commit and cannot be had inside stops commits, and says which setting it is.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress

from sandboxd.base import caller_environment
from sandboxd.base.pathnames import is_within
from sandboxd.sandbox import repository
from sandboxd.sandbox.mounts import git_config, harmless, stand_ins
from sandboxd.sandbox.mounts.git_config import Setting
from sandboxd.sandbox.mounts.runtimes import SYSTEM_PATH, Runtimes
from sandboxd.sandbox.mounts.tool_facts import from_home
from sandboxd.sandbox.mounts.user_files import UserFiles, certificates, to_allow

CONFIG, IGNORE, ATTRIBUTES = "/etc/gitconfig", "/etc/gitignore", "/etc/gitattributes"

# Of any other section, only switches and numbers are passed on.
_SECTIONS = (
    *("add", "advice", "alias", "am", "apply", "attr", "author", "blame", "branch", "checkout"),
    *("clean", "clone", "color", "column", "commit", "committer", "core", "diff", "difftool"),
    *("feature", "fetch", "filter", "format", "fsck", "gc", "gitflow", "gpg", "grep", "help"),
    *("hook", "hooks", "i18n", "index", "init", "interactive", "lfs", "log", "mailinfo"),
    *("mailmap", "merge", "mergetool", "notes", "pack", "pager", "pretty", "protocol", "pull"),
    *("push", "rebase", "receive", "remote", "remotes", "repack", "rerere", "reset", "revert"),
    *("safe", "secrets", "sequence", "ssh", "stash", "status", "submodule", "tag", "tar"),
    *("trailer", "transfer", "url", "user", "versionsort", "worktree"),
)
_OF_HTTP = ("sslcainfo", "version", "postbuffer")
# They lead to credentials or to programs on the machine, and change no result.
_LEFT_OUT = ("core.askpass", "core.fsmonitor", "core.gitproxy")
_ALWAYS_THERE = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
_FILES = (
    *("core.attributesfile", "commit.template", "mailmap.file", "blame.ignorerevsfile"),
    *("diff.orderfile", "gpg.*.allowedsignersfile", "gpg.*.revocationfile"),
)
_DIRECTORIES = ("core.hookspath", "init.templatedir")
_PROGRAMS = re.compile(
    r"filter\.\*\.(clean|smudge|process)|merge\.\*\.driver|diff\.\*\.(textconv|command)"
    r"|gpg\.(\*\.)?program|(hook|trailer)\.\*\.(command|cmd)"
)
_SHAPES_COMMITS = re.compile(r"(filter|merge|hook|gpg|commit|trailer|user|author|committer)\..*")
_SIGNERS = {"ssh": ("ssh-keygen", "ssh_agent"), "openpgp": ("gpg", "gpg_agent")}
_IDENTITY = caller_environment.pattern(caller_environment.GIT_IDENTITY)
_LOCATING = caller_environment.pattern(caller_environment.GIT_SETTINGS)
_PUBLIC_KEY = re.compile(r"(ssh|ecdsa|sk)-[\w@.-]+ AAAA[A-Za-z0-9+/=]+")
_MAX_DEPTH = 10  # git's own limit on includes
_WHY = "named by the user's git settings"


class GitSettings:
    def __init__(
        self,
        files: UserFiles,
        runtimes: Runtimes | None,
        sent: Mapping[str, str],
        missing_agents: Mapping[str, str],
    ) -> None:
        """Adds hooks and programs to the mount table. `missing_agents` has advice, by key."""
        self._files, self._runtimes, self._home = files, runtimes, files.home
        self._sent, self._missing_agents = sent, missing_agents
        self.generated: dict[str, str] = {}
        self.scripts: dict[str, str] = {}
        self.environment = {name: value for name, value in sent.items() if _IDENTITY.match(name)}
        self._stamps: list[object] = []
        self._stops: list[str] = []
        self._needed: list[tuple[str, str]] = []  # settings, and the paths that they rest on
        self._forced: list[Setting] = []  # over the repository's own settings
        self._named_by_repository: dict[str, str] = {}
        self._copied_files: list[Setting] = []
        self._system: list[Setting] = []
        self._global: list[Setting] = []
        self._settings_home = f"{sent.get('XDG_CONFIG_HOME') or f'{self._home}/.config'}/git"
        self._git = self._find_git()
        self.generated[IGNORE] = ""
        try:
            self._read()
        except git_config.UnreadableError as error:
            self._stops.append(f"the user's git settings cannot be read ({error}); mend them")
        self._global.append(Setting("core.excludesfile", IGNORE))

    def finish(self, *, has_home: bool) -> dict[str, str]:
        """Call once the mount table is complete. Returns what goes in the private home."""
        self._add_repositorys_files()
        if self._files.table.shows(os.path.realpath(f"{self._home}/.gitconfig")):
            self._forced += self._copied_files  # the real config names files that are not there
        for key, path in self._needed:
            if not self._files.is_reachable(path):
                is_denied = self._files.is_denied(real := os.path.realpath(path))
                fix = "take it out of `deny_paths`, or move it" if is_denied else to_allow(real)
                self._stops.append(f"{key} needs {path}, which is not in the sandbox; {fix}")
        if self._stops:  # git quotes a value that it does not know, before it commits or merges
            reasons = ". ".join(dict.fromkeys(self._stops))
            self._forced.append(Setting("commit.cleanup", f"(sandboxd stopped this: {reasons})"))
        self.environment["GIT_CONFIG_SYSTEM"] = CONFIG
        for number, one in enumerate(self._forced):
            self.environment["GIT_CONFIG_COUNT"] = str(number + 1)
            self.environment[f"GIT_CONFIG_KEY_{number}"] = one.key
            self.environment[f"GIT_CONFIG_VALUE_{number}"] = one.value or ""
        own = git_config.spell([*self._global, *self._forced])
        self.generated[CONFIG] = git_config.spell(self._system) + ("" if has_home else own)
        return {f"{self._home}/.gitconfig": own} if has_home else {}

    def _find_git(self) -> str | None:
        """The daemon runs it, so it must be one that no tool can have written."""
        for directory in (*SYSTEM_PATH, *os.get_exec_path()):
            git = shutil.which("git", path=directory) if directory.startswith("/") else None
            if git and not any(map(self._files.writable.trees, (git, os.path.realpath(git)))):
                return git
        return None

    def _read(self) -> None:
        sent = self._sent
        usual = [f"{self._settings_home}/config", f"{self._home}/.gitconfig"]
        if sent.get("GIT_CONFIG_NOSYSTEM", "").lower() in ("", "0", "false", "no", "off"):
            self._system += self._copied(sent.get("GIT_CONFIG_SYSTEM", CONFIG))
        for path in [sent["GIT_CONFIG_GLOBAL"]] if "GIT_CONFIG_GLOBAL" in sent else usual:
            self._global += self._copied(path)
        if attributes := self._files.read_public(ATTRIBUTES):
            self.generated[ATTRIBUTES] = attributes
        self._effective = effective = self._in_effect()
        last = {one.key: one for one in effective}
        for one in effective:
            if one.scope == "command":
                self._forced += self._passed_on(one)
            elif _is_local(one) and self._is_included_from_outside(one):
                self._add_included(one)
            if _SHAPES_COMMITS.match(one.key) and not _is_local(one) and not _harmless(one):
                self._stops.append(f"{one.key} holds a credential; keep that in another place")
        self._add_ignore_and_attributes(last)
        self._require_filters(last)
        self._add_signing(last)
        self._check_hooks(last.get("core.hookspath"))

    def _is_included_from_outside(self, one: Setting) -> bool:
        is_own = self._repository and is_within(one.origin, self._repository.common or "/")
        return not (is_own and "/../" not in one.origin) and not self._files.is_reachable(
            one.origin
        )

    def _add_included(self, one: Setting) -> None:
        """From a file that the repository's config names, which may be any file at all."""
        if not self._files.find(one.origin):
            self._needed.append(("include.path", one.origin))
        elif one.key.partition(".")[0] in _SECTIONS and "." in one.key:
            self._global += self._passed_on(one)

    def _parsed(self, path: str) -> tuple[Setting, ...]:
        found = self._files.host_fs.resolve(path)
        if not path.startswith("/") or not os.path.isfile(found.path):
            return ()
        if not self._git:
            raise git_config.UnreadableError("the daemon finds no git on its PATH")
        stamp = found.path, self._files.host_fs.stamp(found.path)
        self._stamps.append(stamp)
        return git_config.of_file(self._git, path, stamp)

    def _copied(self, path: str, depth: int = 0) -> list[Setting]:
        if not (settings := self._parsed(path)) or not self._files.find(path):
            self._needed += [("git's config", path)] if settings else []
            return []
        copy: list[Setting] = []
        for one in settings:
            if one.kind not in ("include.path", "includeif.*.path"):
                copy += self._passed_on(one)
            elif one.value and depth < _MAX_DEPTH:
                included = self._copied(self._beside(path, one.value), depth + 1)
                if one.kind == "include.path":
                    copy += included
                else:
                    condition = self._condition(one.subsection, path)
                    name = self._generate(git_config.spell(included))
                    copy.append(Setting(f"includeif.{condition}.path", name))
        return copy

    def _beside(self, config: str, path: str) -> str:
        return os.path.join(os.path.dirname(config), from_home(path, self._home))

    def _condition(self, condition: str, config: str) -> str:
        kind, _, pattern = condition.partition(":")
        if kind == "onbranch":
            self._stamps.append("onbranch")
        if kind.startswith("gitdir") and pattern.startswith("./"):
            pattern = os.path.dirname(os.path.realpath(config)) + pattern[1:]
        return harmless.without_userinfo(f"{kind}:{from_home(pattern, self._home)}")

    def _generate(self, text: str) -> str:
        self.generated[name := f"{stand_ins.OWN}/git/{len(self.generated)}"] = text
        return name

    def _in_effect(self) -> tuple[Setting, ...]:
        project = self._files.profile.project
        self._repository = found = repository.find(project, self._home) if project else None
        environment = {name: value for name, value in self._sent.items() if _LOCATING.match(name)}
        environment["HOME"] = self._home
        if project:
            self._files.host_fs.lstat(f"{project}/.git")
        if found and found.git_directory:
            environment["GIT_DIR"] = found.git_directory
            for config in (f"{found.common}/config", f"{found.git_directory}/config.worktree"):
                for one in self._parsed(config):
                    if one.kind in ("include.path", "includeif.*.path") and one.value:
                        self._parsed(self._beside(config, one.value))
            if "onbranch" in self._stamps:
                self._stamps.append(self._files.host_fs.stamp(f"{found.git_directory}/HEAD"))
        return (
            git_config.in_effect(self._git, environment, tuple(self._stamps)) if self._git else ()
        )

    def _passed_on(self, setting: Setting) -> Iterator[Setting]:
        if not (one := _harmless(setting)) or one.key == "core.excludesfile":
            return
        path = self._path(one)
        if path and self._is_users_word(one):
            if one.kind in _FILES:
                text = self._files.read_public(path)
                path = path if text is None else self._generate(text)
            elif one.key.endswith(".sslcainfo"):
                path = self._generate(certificates(self._files.read(path) or ""))
            elif one.key == "user.signingkey":
                path = self._public_key(path)
            elif one.key in _DIRECTORIES:
                self._show_hooks(path)
            else:
                path = None
            one = one._replace(value=path or one.value)
        if one.key == "core.sshcommand":
            one = one._replace(value=self._with_public_keys(one.value or ""))
        if _PROGRAMS.fullmatch(one.kind) and self._is_users_word(one):
            self._show_command(one.value or "")
        yield one

    def _path(self, one: Setting) -> str | None:
        path = from_home(one.value or "", self._home)
        return path if path.startswith("/") else None

    def _is_users_word(self, one: Setting) -> bool:
        """If not, a tool may have chosen the value, and it opens nothing."""
        if one.scope == "command" and not one.origin:
            return True
        origin = os.path.realpath(one.origin)
        is_writable = self._files.table.access(origin) == "write"
        return not (
            _is_local(one) or (is_writable and self._files.writable.may_have_written(origin))
        )

    def _public_key(self, path: str) -> str:
        """Given the public half, ssh-keygen asks the agent."""
        texts = (self._files.read_public(one) or "" for one in (path, f"{path}.pub"))
        public = next(filter(None, map(_PUBLIC_KEY.match, texts)), None)
        return self._generate(f"{public[0]}\n") if public and not self._is_granted(path) else path

    def _with_public_keys(self, command: str) -> str:
        """Or else the agent would offer its first key, which may be another account's."""

        def public(key: re.Match[str]) -> str:
            return self._public_key(from_home(key[0], self._home))

        return re.sub(r"(?<=-i )[~/][^\s'\"]+", public, command)

    def _is_granted(self, path: str) -> bool:
        return os.path.realpath(path) in map(os.path.realpath, self._files.profile.read)

    def _show_command(self, command: str) -> None:
        with suppress(ValueError, IndexError):
            program, *arguments = (from_home(word, self._home) for word in shlex.split(command))
            scripts = [word for word in arguments[:1] if word.startswith("/")]
            for word in (program, *scripts) if self._runtimes else ():
                if self._runtimes and (word.startswith("/") or "/" not in word):
                    self._runtimes.add_program(word)

    def _show_hooks(self, directory: str) -> None:
        if not (found := self._files.find(directory)):
            return
        if not is_within(os.path.realpath(self._settings_home), found.path):
            self._files.show(directory, _WHY)
        for hook in self._hooks(found.path):
            if self._runtimes:
                self._runtimes.add_program(f"{directory}/{os.path.basename(hook)}")

    def _hooks(self, directory: str) -> list[str]:
        names = self._files.host_fs.listing(directory, 500)
        paths = (f"{directory}/{name}" for name in names if "." not in name)
        return [path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)]

    def _check_hooks(self, setting: Setting | None) -> None:
        """git takes a hook that it cannot find for one that passed."""
        found = self._repository
        if setting and setting.value:
            root = found.root if found else self._files.profile.workdir
            directory = os.path.join(root, from_home(setting.value, self._home))
        elif found and found.common:
            directory = f"{found.common}/hooks"
        else:
            return
        name = "core.hooksPath" if setting else "a hook"
        hooks = self._hooks(self._files.host_fs.resolve(directory).path)
        if hooks and not self._files.is_reachable(hooks[0]) and not os.path.islink(hooks[0]):
            self._needed.append((name, os.path.normpath(directory)))
        else:
            self._needed += [(name, f"{directory}/{os.path.basename(hook)}") for hook in hooks]

    def _add_ignore_and_attributes(self, last: Mapping[str, Setting]) -> None:
        for key, name in _ALWAYS_THERE.items():
            one = last.get(key)
            path = self._path(one) if one else f"{self._settings_home}/{name}"
            if one and one.value and not path and self._repository:
                path = os.path.join(self._repository.root, one.value)
            if not path or not self._files.host_fs.resolve(path).info or path == os.devnull:
                continue
            if one and not self._is_users_word(one) and not self._is_global(key, path):
                self._needed.append((key, path))
                self._named_by_repository[key] = path
            elif (text := self._files.read_public(path)) is None:
                self._needed.append((key, path))
            else:
                if name == "ignore":
                    self.generated[IGNORE] = text.removesuffix("\n") + "\n"
                copy = Setting(key, IGNORE if name == "ignore" else self._generate(text))
                self._copied_files.append(copy)
                if not one and name != "ignore":
                    self._global.insert(0, copy)
                elif one and one.scope not in ("system", "global"):
                    self._forced.append(copy)

    def _is_global(self, key: str, path: str) -> bool:
        """Whether the user's own settings name this file too."""
        named = (self._path(o) for o in self._effective if o.key == key and self._is_users_word(o))
        return path in (*named, f"{self._settings_home}/{_ALWAYS_THERE[key]}")

    def _add_repositorys_files(self) -> None:
        """Only now is it known what the guards hide, and a copy must not get around them."""
        for key, path in self._named_by_repository.items():
            if self._files.is_reachable(path):
                if key == "core.excludesfile":
                    text = self._files.read_public(path) or ""
                    self.generated[path := IGNORE] = text.removesuffix("\n") + "\n"
                self._forced.append(Setting(key, path))

    def _require_filters(self, last: Mapping[str, Setting]) -> None:
        """Or else git commits the unfiltered file when a filter's program is missing."""
        commands = (one for one in last.values() if _PROGRAMS.fullmatch(one.kind) and one.value)
        for name in sorted({one.subsection for one in commands if one.key.startswith("filter.")}):
            key = f"filter.{name}"
            if f"{key}.required" not in last:
                self._global.append(Setting(f"{key}.required", "true"))
                for way in ("clean", "smudge"):  # a required filter must go both ways
                    if f"{key}.{way}" not in last and f"{key}.process" not in last:
                        self._global.append(Setting(f"{key}.{way}", "cat"))

    def _add_signing(self, last: Mapping[str, Setting]) -> None:
        if not any(key.endswith((".gpgsign", ".signingkey")) for key in last):
            return
        key = last.get("user.signingkey")
        if key and _is_local(key) and (path := self._path(key)):
            self._forced.append(Setting(key.key, self._public_key(path)))
        form = last.get("gpg.format", Setting("", "openpgp")).value or ""
        program, agent = _SIGNERS.get(form, ("", ""))
        if advice := self._missing_agents.get(agent):
            own = last.get(f"gpg.{form}.program")
            own = own or (last.get("gpg.program") if form == "openpgp" else None)
            self.scripts["git-signer"] = stand_ins.advising(
                own.value or program if own else program,
                f"git is set to sign (commit.gpgsign, user.signingkey), and {advice}",
            )
            self._global.append(Setting(f"gpg.{form}.program", f"{stand_ins.DIRECTORY}/git-signer"))


def _is_local(one: Setting) -> bool:
    return one.scope in ("local", "worktree")


def _harmless(one: Setting) -> Setting | None:
    section, name = one.key.partition(".")[0], one.key.rpartition(".")[2]
    is_switch = re.fullmatch(r"true|false|yes|no|on|off|\d{0,3}", one.value or "", re.IGNORECASE)
    is_known = section in _SECTIONS or (section == "http" and name in _OF_HTTP)
    if one.key in _LEFT_OUT or section == "credential" or not (is_known or is_switch):
        return None
    key = harmless.value("", one.key)
    if key is None or is_switch:
        return one._replace(key=key) if key else None
    is_free = section == "alias" or one.kind in ("user.signingkey", "trailer.*.key")
    value = harmless.value("" if is_free else name, one.value or "")
    return None if value is None else one._replace(key=key, value=value)
