"""Makes an imported `npx` or `uvx` command run the package that it ran before."""

import os
import re
from dataclasses import replace
from pathlib import Path

from sandboxd.admin.importing.env_file import read_dotenv
from sandboxd.admin.importing.launch import PROJECT, Inherited, Launch, env_file_path
from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.servers.packages.command_line import RUNNERS, plain_words, recognise
from sandboxd.servers.packages.registries import Resolver
from sandboxd.servers.packages.runners import Npx
from sandboxd.servers.packages.user_programs import NoInstallerError

_PATH_OPTIONS = re.compile(r"--(directory|project|from|with-editable|with-requirements|spec)")


def _unwrapped(launch: Launch, home: str) -> Launch:
    """Without a shell or `env` around a runner, and with the runner's own paths made absolute."""
    command, env = list(launch.command), dict(launch.env)
    match os.path.basename(command[0]), *command[1:]:
        case ("sh" | "bash" | "zsh", "-c" | "-lc", script):
            command = plain_words(script.removeprefix("exec ")) or command
    words = command[1:] if os.path.basename(command[0]) == "env" else command
    while words[1:] and (assignment := re.fullmatch(r"(\w+)=(.*)", words[0])):
        env[assignment[1]], words = assignment[2], words[1:]
    if not words or os.path.basename(words[0]) not in RUNNERS:
        return launch
    here = replace(launch, directory=launch.directory.replace(PROJECT, os.getcwd()))
    is_uv_run = os.path.basename(words[0]) == "uv" and "run" in words and "tool" not in words[:2]
    command, rest = words[:1], list(words[1:])
    while rest and (
        rest[0].startswith("-") or rest[0] in ("run", "tool") or command[-1].startswith("-")
    ):
        option, equals, value = (word := rest.pop(0)).partition("=")
        if option == "--env-file" and "uv" in os.path.basename(words[0]) and (equals or rest):
            env = read_dotenv(env_file_path(launch, value or rest.pop(0), home)) | env
        elif _PATH_OPTIONS.fullmatch(option) and (equals or rest):
            value = value or rest.pop(0)
            is_path = option in ("--directory", "--project") or re.match(r"[.~]", value)
            command += [option, here.absolute(value, home) if is_path else value]
        else:
            command.append(word)
    if is_uv_run and "--directory" not in command and not launch.directory.startswith(PROJECT):
        command[1:1] = ["--directory", launch.directory]
    return replace(launch, command=command + rest, env=env)


def resolve_package(launch: Launch, home: str) -> Launch:
    """Resolves an `npx` or `uvx` package, and leaves other commands. Raises RequestError."""
    launch = launch if "image" in launch.profile else _unwrapped(launch, home)
    if "image" in launch.profile or not (runner := recognise(launch.command)):
        return launch
    here = os.getcwd()
    directory = launch.directory.replace(PROJECT, here)
    if not os.path.isdir(directory):  # a project that is gone; the trial start says so
        return replace(launch, package_directory=directory)
    variables = {
        name: os.environ.get(value.variable, "") if isinstance(value, Inherited) else value
        for name, value in launch.env.items()
        if isinstance(value, str | Inherited)
    }
    untrusted = [here, directory, launch.project or here]
    resolver = Resolver(runner, home, os.environ.get("PATH", ""), variables, untrusted)
    try:
        source = resolver.resolve(directory)
    except NoInstallerError:
        return launch  # the trial start says so
    try:
        at_home = source if directory == home else resolver.resolve(home)
    except RequestError:
        at_home = None
    if launch.directory.startswith(PROJECT):
        if not (at_home and at_home.is_same_package(source)):
            raise RequestError(
                f"{runner.packages[0]} is one package in {directory} and another elsewhere, and "
                "the entry is for all projects. If this one is meant, give the entry a `cwd` or "
                "move it to the project's config; if not, import from another directory"
            )
    elif not source.program and (source != at_home or directory != (launch.project or directory)):
        launch = replace(launch, package_directory=directory)
    if not source.program:
        return launch
    launch.notes.append(f"{runner.packages[0]} is installed already, as {source.program}")
    command = [source.program, *runner.arguments]
    real = Path(source.program).resolve()
    if not isinstance(runner, Npx) or "node_modules" in real.parts:
        return replace(launch, command=command)  # mounted as the program's runtime
    # The project's own package, a workspace or a linked package, and what it may require.
    code = [next((d for d in real.parents if (d / "package.json").exists()), real)]
    code += [d / "node_modules" for d in real.parents if (d / "node_modules").is_dir()]
    if not os.access(real, os.X_OK):  # npx would make it executable
        command.insert(0, "node")
    read = [str(real if is_within(home, str(path)) else path) for path in code]
    return replace(launch, command=command, profile={"read": read})
