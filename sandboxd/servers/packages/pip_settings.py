"""Asks the user's pip for the settings with which it installs."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress

from sandboxd.servers.packages.user_programs import NoInstallerError, UserPrograms

# A Python without pip still has the wheel from which `venv` installs one.
_PIP = """
import glob, importlib.util, os, runpy, sys
if not importlib.util.find_spec("pip"):
    bundled = os.path.dirname(os.__file__) + "/ensurepip/_bundled"
    for directory in (bundled, "/usr/share/python-wheels"):
        sys.path += glob.glob(directory + "/pip-*.whl")
runpy.run_module("pip", run_name="__main__")
"""


def pip_settings(programs: UserPrograms, variables: Mapping[str, str]) -> dict[str, str]:
    """By their names in pip.conf, and with `index-url` also where it is the default."""

    def pip(*arguments: str) -> str:
        env = {**variables, "COLUMNS": "2000"}
        with suppress(NoInstallerError):
            return programs.run(["pip", *arguments], env)
        return programs.run(["python3", "-c", _PIP, *arguments], env)

    listed = dict(re.findall(r"(?m)^([\w:.-]+)=(.*)$", pip("config", "list")))
    settings = {
        key.removeprefix(section): str(ast.literal_eval(value))
        for section in ("global.", "install.", ":env:.")
        for key, value in listed.items()
        if key.startswith(section)
    }
    if not settings.get("index-url"):
        default = re.findall(r"--index-url <url>.*?\(default (\S+)\)", pip("install", "--help"))
        settings["index-url"] = "".join(default[:1])
    return settings
