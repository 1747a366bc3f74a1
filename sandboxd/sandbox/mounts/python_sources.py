"""Shows the source of editable installs and of PYTHONPATH, and not the projects around it."""

import os
import re
from collections.abc import Iterable, Iterator

from sandboxd.base.pathnames import ancestors
from sandboxd.sandbox.mounts.user_files import UserFiles, read_text

_WHY = "the source of a Python package"
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_MAX_NAMES, _MAX_MODULES = 5000, 64


def show_editable(roots: Iterable[str], files: UserFiles) -> list[str]:
    """Returns the sources that were left out because a tool may have named them."""
    withheld = []
    for pointer in _pointers(roots, files):
        for path in _named_by(pointer):
            if files.table.shows(os.path.realpath(path)) or not files.find(path):
                continue
            if files.writable.may_have_written(pointer) or not _is_in_a_project(path):
                withheld.append(path)
            else:
                show_importable(path, files)
    return withheld


def show_importable(path: str, files: UserFiles) -> None:
    if not os.path.isdir(path) or os.path.exists(f"{path}/__init__.py"):
        files.show(path, _WHY)
    elif found := files.find(path):
        names = files.host_fs.listing(found.path, _MAX_NAMES)
        if not {".git", *_PROJECT_FILES} & names.keys() and files.show(path, _WHY):
            return
        modules = (
            name
            for name in names
            if name.endswith((".py", ".so", ".egg-info"))
            or os.path.exists(f"{path}/{name}/__init__.py")
        )
        for name in list(modules)[:_MAX_MODULES]:
            files.show(f"{path}/{name}", _WHY)


def _pointers(roots: Iterable[str], files: UserFiles) -> Iterator[str]:
    for root in sorted(roots):
        if not os.path.exists(f"{root}/lib") or root == "/usr":
            continue
        for python in files.host_fs.listing(f"{root}/lib", _MAX_NAMES):
            if python.startswith("python3"):
                packages = f"{root}/lib/{python}/site-packages"
                for name in files.host_fs.listing(packages, _MAX_NAMES):
                    if name.endswith(".pth") or re.match(r"_+editable_.*\.py$", name):
                        yield f"{packages}/{name}"


def _named_by(pointer: str) -> list[str]:
    text = read_text(pointer, 1 << 16) or ""
    if pointer.endswith(".pth"):
        paths = [line.rstrip() for line in re.findall(r"^/[^\0\n]*$", text, re.MULTILINE)]
    else:  # an import hook, which holds a table of modules and their paths
        paths = re.findall(r"""['"](/[^'"\0\n]+)['"]""", text)
    modules = (path if os.path.exists(path) else f"{path}.py" for path in paths[:_MAX_MODULES])
    return [os.path.normpath(path.removesuffix("/__init__.py")) for path in modules]


def _is_in_a_project(path: str) -> bool:
    directories = [path, *ancestors(path)][:4]
    return any(os.path.exists(f"{d}/{name}") for d in directories for name in _PROJECT_FILES)
