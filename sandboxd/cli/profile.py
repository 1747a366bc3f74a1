"""`sandboxd profile`. Its longer commands are in `_learn_and_test.py` and `_replay.py`."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sandboxd.base.errors import DeniedError, RequestError
from sandboxd.base.paths import Dirs
from sandboxd.cli import _learn_and_test, _replay
from sandboxd.cli._config import home_and_project, load_config
from sandboxd.cli._options import ConfigFile, Json, Project, list_by_default
from sandboxd.cli._output import print_json, print_table, say, warn

if TYPE_CHECKING:
    from sandboxd.config.config import Config

app = typer.Typer(help="List, show, explain, compare, replay, learn and test profiles.")


def list_(config_file: ConfigFile = None, as_json: Json = False) -> None:
    """List the profiles, and what runs under each."""
    from sandboxd.admin.tuning.origins import users

    used = users(load_config(config_file))
    if as_json:
        print_json([{"profile": name, "used_by": by} for name, by in used.items()])
    else:
        print_table(("PROFILE", "USED BY"), [(n, ", ".join(by)) for n, by in used.items()])


list_by_default(app, list_)


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="The profile.")],
    config_file: ConfigFile = None,
    project: Project = None,
    as_json: Json = False,
) -> None:
    """Show a profile as it is enforced, and where each setting came from."""
    from sandboxd.admin.tuning.origins import origins
    from sandboxd.config.paths import PathVariables
    from sandboxd.config.toml_writer import toml_key, toml_value

    config, (home, project) = load_config(config_file), home_and_project(project)
    found = origins(config, name, PathVariables(home, project))
    refusal = _ceilings_refusal(config, name, home, project)
    if as_json:
        settings = [asdict(one) | {"key": toml_key(*one.key)} for one in found]
        print_json({"profile": name, "settings": settings, "ceiling": refusal})
        return
    rows = [
        (toml_key(*o.key), toml_value(o.value), f"{o.profile} ({_short(o.source)})") for o in found
    ]
    print_table(("KEY", "VALUE", "FROM"), rows)
    if refusal:
        warn(refusal)


@app.command()
def why(
    name: Annotated[str, typer.Argument(help="The profile.")],
    target: Annotated[
        str, typer.Argument(help="A path that starts with /, ~ or ., a syscall, a host or a URL.")
    ],
    method: Annotated[
        str, typer.Option("--method", metavar="METHOD", help="The request's method, for a URL.")
    ] = "GET",
    config_file: ConfigFile = None,
    project: Project = None,
    as_json: Json = False,
) -> None:
    """Say whether a profile allows one path, host or syscall, and why."""
    from sandboxd.admin.tuning.origins import origins, source_of
    from sandboxd.admin.tuning.why import of_hostname, of_path, of_syscall
    from sandboxd.config.paths import PathVariables

    config, (home, project) = load_config(config_file), home_and_project(project)
    profile = config.profile(name, home=home, project=project)
    if re.match(r"[/~.]|\{project\}", target) or re.match(r"[\w-]+/", target):
        path = os.path.abspath(os.path.expanduser(target.replace("{project}", project)))
        answer = of_path(profile, path, config, Dirs.find())
    elif re.fullmatch(r"\w+", target) and target != "localhost":
        answer = of_syscall(profile, target)
    else:
        answer = of_hostname(profile.network, target, method)
    source = answer.setting and source_of(
        origins(config, name, PathVariables(home, project)), *answer.setting
    )
    refusal = _ceilings_refusal(config, name, home, project)
    if as_json:
        facts = {key: value for key, value in asdict(answer).items() if key != "setting"}
        print_json(facts | {"source": source, "ceiling": refusal})
        return
    where = f" ({_short(source)})" if source else ""
    say(f"{answer.kind} {answer.target}: {answer.access}\n  {answer.reason}{where}")
    if refusal:
        warn(refusal)


@app.command()
def diff(
    old: Annotated[str, typer.Argument(help="A profile's name, or a config file.")],
    new: Annotated[str, typer.Argument(help="Another of the same kind.")],
    config_file: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Say what got wider or narrower. Exits with 1 if anything got wider."""
    from sandboxd.admin.tuning.difference import between_configs, between_profiles, symbolic

    files = ["/" in one or one.endswith(".toml") for one in (old, new)]
    if any(files) and (config_file or not all(files)):
        raise RequestError("compare two profiles of one config, or two config files")
    if all(files):
        changes = list(between_configs(load_config(Path(old)), load_config(Path(new))))
    else:
        config = load_config(config_file)
        changes = between_profiles(f"profiles.{new}", symbolic(config, old), symbolic(config, new))
    wider = any(change.direction == "wider" for change in changes)
    if as_json:
        print_json({"wider": wider, "changes": [asdict(change) for change in changes]})
    else:
        say("\n".join(map(str, changes)) or "Nothing got wider or narrower.")
    raise typer.Exit(int(wider))


app.command()(_replay.replay)
app.command()(_learn_and_test.learn)
app.command("test")(_learn_and_test.check_cases)


def _ceilings_refusal(config: "Config", name: str, home: str, project: str) -> str | None:
    from sandboxd.config.system_config import SYSTEM_CONFIG

    try:
        SYSTEM_CONFIG.ceiling().admit(
            config.profile(name, home=home, project=project), None, project
        )
    except DeniedError as error:
        return f"no call runs under this profile: {error}"
    except RequestError:
        pass  # it needs a project, and this is none
    return None


def _short(source: str) -> str:
    return source.removeprefix(f"{Dirs.find().config_dir}/")
