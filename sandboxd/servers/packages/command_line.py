"""Recognises a command such as `npx` or `uvx`, and sorts its options."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from sandboxd.base.errors import RequestError
from sandboxd.config.command_template import MAX_WORD
from sandboxd.servers.packages.runners import (
    INSTALL_IT,
    UV_PROJECT_OPTIONS,
    Bunx,
    Npx,
    Pipx,
    Runner,
    UvEnvironment,
    Uvx,
    values_of,
)

RUNNERS = ("npx", "npm", "pnpm", "pnpx", "yarn", "bun", "bunx", "uv", "uvx", "pipx")

# The options that are understood; one that takes a value ends in "=". Any other is refused: it may
# name a file that the download cannot see, and its value could be mistaken for the package.
_NPX_DROPPED = """
    -y --yes -q --quiet -s --silent -d --verbose --loglevel= --prefer-offline --prefer-online
    --cache= --no --no-install --no-yes --offline -p= --package= -c= --call= --bun -b
    --reporter= --allow-build= --no-workspaces --ignore-existing --node-options= --color
"""
_NPX_KEPT = """
    --registry= --@scope:registry= --tag= --before= --min-release-age= --omit= --include= -f --force
    --ignore-scripts --legacy-peer-deps --strict-peer-deps --engine-strict --foreground-scripts
    --audit --no-audit --fund --no-fund --update-notifier --no-update-notifier --progress
    --no-progress --no-color --strict-ssl --no-strict-ssl --fetch-retries= --fetch-timeout=
"""
_UVX_DROPPED = """
    -q -qq --quiet --isolated --no-env-file --no-progress --offline --from= --cache-dir=
    --directory= --project=
"""
_UVX_KEPT = """
    -w= --with= -p= --python= --index= --default-index= -i= --index-url= --extra-index-url= -f=
    --find-links= --no-index --index-strategy= --keyring-provider= --allow-insecure-host=
    --resolution= --prerelease= --prerelease-package= --fork-strategy= --exclude-newer=
    --exclude-newer-package= --torch-backend= --python-platform= -C= --config-setting=
    --config-settings-package= --refresh --refresh-package= --reinstall --reinstall-package= -U
    --upgrade -P= --upgrade-package= --no-binary --no-binary-package= --no-build --no-build-package=
    --no-build-isolation --no-build-isolation-package= --no-sources --link-mode= --compile-bytecode
    --lfs -n --no-cache --no-config --managed-python --no-managed-python --python-preference=
    --no-python-downloads --native-tls --system-certs --preview -v -vv --verbose --color=
    --with-requirements= --with-editable= -c= --constraints= --constraint= --overrides= --override=
    -b= --build-constraints= --preview-features= --no-preview --no-native-tls --python-fetch=
"""
_UV_RUN_DROPPED = """
    --frozen --locked --no-sync --no-project --active --exact --script -s -m --module
"""
_PIPX_DROPPED = "--spec= --no-cache -q --quiet -v --verbose --fetch-missing-python"
_PIPX_KEPT = "--python= -i= --index-url= --pip-args="
# Any other setting of npm's is safe to pass on when it is written as --name=value or --no-name.
_NPM_FILES = re.compile(r"--((user|global)config|prefix|cafile|workspaces?|global|location)$")


def recognise(argv: Sequence[str]) -> Runner | None:
    """Raises RequestError for an option that cannot work in a sandbox."""
    directory, program = os.path.split(argv[0])
    npm, uv = (os.path.join(directory, name) for name in ("npm", "uv"))
    any_npm = npm if os.path.exists(npm) else "npm"
    match program, *argv[1:]:
        case ("npx", *words):
            return _npx(Npx, npm, words)
        case ("npm", "exec" | "x", *words):
            options_end = words.index("--") if "--" in words else len(words)
            before, after = words[:options_end], words[options_end + 1 :]
            return _npx(Npx, npm, [*before, *after])
        case ("pnpx", *words) | ("pnpm" | "yarn", "dlx", *words):
            return _npx(Npx, any_npm, words)
        case ("pnpm", option, "dlx", *words) if option.startswith("-"):
            return _npx(Npx, any_npm, [option, *words])
        case ("bunx", *words) | ("bun", "x", *words):
            return _npx(Bunx, any_npm, words)
        case ("uvx", *words) | ("uv", "tool", "run", *words):
            return _uvx(uv, words)
        case ("uv", *words) if "run" in words:
            return _uv_run(uv, words)
        case ("pipx", "run", *words):
            kept, dropped, (first, *arguments) = _split(
                "pipx run", words, _PIPX_KEPT, _PIPX_DROPPED
            )
            spec = values_of(dropped, "--spec")[-1:]
            command = first if spec else re.split(r"[^\w.-]", first)[0]
            return Pipx("python3", kept, tuple(spec or [first]), command, tuple(arguments), dropped)
    return None


def _npx(kind: type[Npx], installer: str, words: list[str]) -> Runner:
    kept, dropped, rest = _split("npx", words, _NPX_KEPT, _NPX_DROPPED)
    packages, script = values_of(dropped, "-p", "--package"), values_of(dropped, "-c", "--call")
    if script and (not packages or not (rest := plain_words(script[-1]) or [])):
        raise RequestError(
            f"`npx -c` needs `-p`, and a command that needs no shell; or {INSTALL_IT}"
        )
    first, *arguments = rest
    command = first if packages else ""
    return kind(installer, kept, tuple(packages or [first]), command, tuple(arguments), dropped)


def _uvx(installer: str, words: list[str]) -> Runner:
    kept, dropped, (first, *arguments) = _split("uvx", words, _UVX_KEPT, _UVX_DROPPED)
    packages = values_of(dropped, "--from")[-1:]
    if re.fullmatch(r"python(@?[\d.]+)?", first):
        first = first.replace("@", "")
        dropped = tuple(one for one in dropped if not one.startswith(("--directory", "--project")))
        return UvEnvironment(
            installer, kept, tuple(packages or [first]), first, tuple(arguments), dropped
        )
    is_address = re.match(r"[\w+]+://|[./]", first)  # only the download shows its program's name
    command = first if packages else "" if is_address else re.split(r"[^\w.-]", first)[0]
    return Uvx(installer, kept, tuple(packages or [first]), command, tuple(arguments), dropped)


def _uv_run(installer: str, words: list[str]) -> Runner | None:
    """None where it names no dependencies, and so runs whatever its working directory holds."""
    words.remove("run")
    keep, drop = _UVX_KEPT + UV_PROJECT_OPTIONS, _UVX_DROPPED + _UV_RUN_DROPPED
    kept, dropped, rest = _split("uv run", words, keep, drop)
    if {"-m", "--module"} & set(dropped):
        rest = ["python", "-m", *rest]
    elif rest[0].endswith((".py", ".pyz")) or {"-s", "--script"} & set(dropped):
        rest = ["python", *rest]
    named = values_of(dropped, "--directory", "--project")
    if any(not one.startswith("/") for one in named):
        return None
    runner = UvEnvironment(installer, kept, ("python",), rest[0], tuple(rest[1:]), dropped)
    return runner if runner.local_paths or values_of(kept, "-w", "--with") or named else None


def plain_words(script: str) -> list[str] | None:
    """The words of a shell command that is nothing more than words."""
    if len(script) > MAX_WORD:  # more than execve takes, and shlex is quadratic in a word
        return None
    with suppress(ValueError):
        return None if re.search(r"[$`;&|<>(){}*?\n#]", script) else shlex.split(script)
    return None


def _split(
    runner: str, words: list[str], keep: str, drop: str
) -> tuple[tuple[str, ...], tuple[str, ...], list[str]]:
    """The options for the installer, the other options, and the words after them."""
    kept: list[str] = []
    dropped: list[str] = []
    known = (keep + drop).split()
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        if re.match(r"-[a-zA-Z][^=]", word) and f"{word[:2]}=" in known:  # as in -p3.12
            word = f"{word[:2]}={word[2:]}"
        name, equals, value = word.partition("=")
        key = re.sub(r"^--@[\w.-]+:", "--@scope:", name)
        if f"{key}=" in known:
            key, value = f"{key}=", value if equals or not words else words.pop(0)
            if not value or (not equals and value.startswith("-") and name != "--pip-args"):
                raise RequestError(f"`{runner} {name}` needs a value")
            word = f"{name}={value}"
        elif key not in known and runner == "npx" and _is_npm_setting(word):
            kept.append(word)
            continue
        elif key not in known or (equals and value not in ("true", "false")):
            raise RequestError(f"`{runner} {name}` is not supported; leave it out, or {INSTALL_IT}")
        (kept if key in keep.split() else dropped).append(word)
    if not (words or values_of(dropped, "-c", "--call")):
        raise RequestError(f"`{runner}` needs the name of a package")
    return tuple(kept), tuple(dropped), words


def _is_npm_setting(word: str) -> bool:
    is_whole = re.fullmatch(r"--no-[\w-]+|--[\w-]+=.+", word)
    return bool(is_whole) and not _NPM_FILES.match(word.partition("=")[0])
