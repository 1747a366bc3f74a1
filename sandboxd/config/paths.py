"""Paths in the config, and what `~` and `{project}` stand for."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator

from sandboxd.base.errors import RequestError
from sandboxd.config.sections.fields import Text
from sandboxd.parsing.placeholders import Template
from sandboxd.policy import deny_patterns
from sandboxd.policy.deny_patterns import Pattern

_ABSOLUTE = re.compile(r"/|~(/|\Z)|\{project\}")
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]\w*\}?|^%\w+%")


class NoProjectError(RequestError):
    pass


def refuse_variables(text: str) -> None:
    if variable := _VARIABLE.search(text):
        raise ValueError(
            f"variables such as {variable[0]} are not expanded; write ~ for the home directory, "
            "{project} for the project, or {$} for a literal $"
        )


def _check(path: str) -> str:
    # Taken literally, a variable or a wildcard would silently grant or deny nothing.
    refuse_variables(path)
    if "*" in path.replace("{*}", ""):
        raise ValueError(
            "wildcards are not expanded; name the directory, which covers all beneath it, "
            "or write {*} for a literal *"
        )
    Template(path).check(["project"])
    if not _ABSOLUTE.match(path):
        raise ValueError(f"{path!r} is not an absolute path; start it with /, ~/ or {{project}}/")
    return path


ConfigPath = Annotated[Text, AfterValidator(_check)]


def is_pattern(text: str) -> bool:
    """In a path with no `*`, a `?` or `[` is only itself."""
    return "*" in text.replace("{*}", "") or not _ABSOLUTE.match(text)


def _check_denial(text: str) -> str:
    if not is_pattern(text):
        return _check(text)
    refuse_variables(text)
    Template(text).check(["project"])
    if not text.strip("!/ ") or text.startswith("#") or re.match(r"!?~[^/]", text):
        raise ValueError(f"{text!r} would match nothing; write a path or a gitignore pattern")
    pattern = PathVariables("/home", "/project").pattern(text)
    if "{project}" in text.removeprefix("!")[1:] or ".." in pattern.text.split("/"):
        raise ValueError("a pattern cannot hold `..`, and {project} only at its start")
    deny_patterns.matcher(deny_patterns.from_root([pattern], ["/"]))
    return text


PathOrPattern = Annotated[Text, AfterValidator(_check_denial)]


@dataclass
class PathVariables:
    """Fills in `~` and `{project}` for one caller. Both have their symlinks resolved."""

    home: str
    project: str | None
    used_project: bool = False

    def use_project(self) -> str:
        advice = "run from the project's directory, or name it with --project"
        if not self.project or not self.project.startswith("/"):
            raise NoProjectError(f"{{project}} is needed, and the caller has none; {advice}")
        project = _normal(self.project)
        if PurePosixPath(_normal(self.home)).is_relative_to(project):
            raise RequestError(
                f"{{project}} cannot be {project}, which would cover the whole home directory; "
                + advice
            )
        self.used_project = True
        return project

    def expand(self, text: str) -> str:
        """Fills in a leading `~` and every `{project}`."""
        start = ""
        if text == "~" or text.startswith("~/"):
            start, text = self.home, text[1:]
        return start + Template(text).fill(lambda _: self.use_project())

    def fill_project(self, text: str) -> str:
        """Fills in `{project}` and leaves other braces, for text that is often JSON."""
        return text.replace("{project}", self.use_project()) if "{project}" in text else text

    def path(self, text: str) -> str:
        return _normal(self.expand(text))

    def pattern(self, text: str) -> Pattern:
        negation, text, base = "!" * text.startswith("!"), text.removeprefix("!"), ""
        if _ABSOLUTE.match(text):
            plain = re.split(r"(?<!\{)\*|[?[]", text.rstrip("/"))[0]
            base = plain.rpartition("/")[0] if "/" in plain else plain
            base, text = self.path(base or "/"), text[len(base) :]
        else:
            text = re.sub(r"^\./", "/", text)
        return Pattern(base, negation + Template(text.replace("{*}", r"\*")).fill(str))


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))
