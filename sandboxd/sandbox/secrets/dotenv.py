"""Tells whether a command is likely to load a `.env`, since many loaders skip one in silence."""

import os
import re

from sandboxd.sandbox.mounts.user_files import read_text

_MAX_BYTES, _MAX_SCRIPTS = 256 << 10, 16
_IS_DOTENV = re.compile(r"\.env([._-].*)?|.*\.env|\.flaskenv|\.dev\.vars.*")
_LOADS = re.compile(
    r"(?i)dot-?env|loadEnv|env[-_]?file|django-environ|decouple|pydantic.settings"
    r"""|(?<![\w.)\]])\.env\b|"(vite|next|nuxt|astro|react-scripts|prisma|wrangler|expo)\""""
)
_RUNS_A_SCRIPT = re.compile(r"""\b(ba|z)?sh\W++[\w./-]{1,255}\.sh|['";&|] *\./\w""")
_ALWAYS_LOAD = {"bun", "bunx", "flask", "pipenv", "docker-compose", "foreman", "honcho", "dotenv"}
# By the programs that run a project's code: the files that say what it depends on.
_MANIFESTS = {
    "node npm npx pnpm yarn tsx ts-node deno vite next jest vitest": "package.json",
    "python pytest uv poetry pdm uvicorn gunicorn": "pyproject.toml requirements.txt Pipfile",
    "ruby bundle rails rake rspec": "Gemfile",
    "php composer": "composer.json",
    "cargo": "Cargo.toml",
    "go": "go.mod",
    "mvn mvnw gradle gradlew": "pom.xml build.gradle build.gradle.kts",
    "make": "Makefile",
    "just": "justfile",
}


def may_load(path: str, command: str) -> bool:
    """By the programs in `command`, the scripts that it names, and the manifests beside `path`."""
    directory, name = os.path.split(path)
    if not _IS_DOTENV.fullmatch(name):
        return False
    # It is a repr, in which a newline is two characters and bytes start with a "b".
    command = re.sub(r"\\[nt]|\bb(?=['\"])", ";", command)
    words = dict.fromkeys(re.findall(r"[\w./-]+", command))
    programs = {os.path.basename(word).rstrip("0123456789.") for word in words}
    if programs & _ALWAYS_LOAD or re.search("dot-?env|loadEnv", command):
        return True
    lists = [files for names, files in _MANIFESTS.items() if programs & set(names.split())]
    is_run = any(lists) or _RUNS_A_SCRIPT.search(command)
    scripts = [w for w in words if is_run and re.search(r"^\./|\.([cm]?[jt]s|py|rb|php|sh)$", w)]
    for file in [*" ".join(lists).split(), *scripts[:_MAX_SCRIPTS]]:
        real = os.path.realpath(os.path.join(directory, file))
        is_near = real.startswith(f"{directory}/") and real != path
        if is_near and _LOADS.search(read_text(real, _MAX_BYTES) or ""):
            return True
    return False
