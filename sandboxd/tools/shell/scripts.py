"""The command lines that a lasting shell runs in its sandbox."""

from functools import cache
from importlib import resources

# Each is one line, so that bash numbers the lines of the caller's command from 1.
_FOREGROUND = (
    'eval "$SANDBOXD_PRELUDE"; __sandboxd_saved=$(__sandboxd_print); '
    "trap '{ [[ -v __sandboxd_status ]] || __sandboxd_save; } 2>/dev/null' EXIT; "
    'eval "$__sandboxd_command"; '
    # Here too, as the command may have replaced the trap with its own.
    '{ __sandboxd_status=$?; __sandboxd_save; } 2>/dev/null; exit "$__sandboxd_status"'
)
# Without the wait, its terminal would hang up on what the command has started with `&`.
_BACKGROUND = (
    'eval "$SANDBOXD_PRELUDE"; eval "$__sandboxd_command"; '
    '__sandboxd_status=$?; wait; exit "$__sandboxd_status"'
)
# By the variable, since a process can leave its group. Succeeds if it found one.
_SIGNAL = """
status=1
for process in /proc/[0-9]*; do
    mapfile -d '' variables <"$process/environ" || continue
    [[ " ${variables[*]} " == *" SANDBOXD_JOB=$1 "* ]] && kill -"$2" "${process#/proc/}" && status=0
done
exit $status
"""
_NOT_A_SCREEN = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat"}


def command(text: str, job: int, *, background: bool) -> tuple[list[str], dict[str, str]]:
    """Its arguments, and the variables that it needs."""
    env = {"SANDBOXD_PRELUDE": _prelude(), "SANDBOXD_JOB": str(job)}
    argv = ["bash", "-c", "--", _BACKGROUND if background else _FOREGROUND, "bash", text]
    return argv, env | _NOT_A_SCREEN if background else env


def signal_job(job: int, number: int) -> list[str]:
    return ["bash", "-c", _SIGNAL, "bash", str(job), str(number)]


def pack(directories: list[str], left_out: list[str]) -> list[str]:
    options = ["--one-file-system", "--anchored", "--no-wildcards", "--sparse"]
    excluded = [f"--exclude={path.lstrip('/')}" for path in left_out]
    return ["tar", "-cf-", "-C/", *options, *excluded, *(one.lstrip("/") for one in directories)]


def unpack() -> list[str]:
    return ["tar", "-xpf-", "-C/", "--skip-old-files"]


@cache
def _prelude() -> str:
    return resources.files(__package__).joinpath("prelude.bash").read_text("utf-8")
