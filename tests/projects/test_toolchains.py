"""A command finds the same program, version and settings as outside, or says that it cannot."""

import re
import subprocess

import pytest

from tests.support import mocks, need
from tests.support.toolbox import tool

pytestmark = pytest.mark.also_root

# As a version manager does it: the variable, or the nearest file, or else the system's program.
SHIM = """#!/bin/sh
directory=$PWD
while [ -n "$directory" ] && [ ! -e "$directory/{file}" ]; do directory=${{directory%/*}}; done
version=${{{variable}:-$(cat "$directory/{file}" 2>/dev/null)}}
exec {home}/{versions}/"$version"/bin/make
"""
MANAGERS = {
    "pyenv": (".pyenv/shims", ".pyenv/versions", ".python-version", "PYENV_VERSION"),
    "asdf": (".asdf/shims", ".asdf/installs/make", ".tool-versions", "ASDF_MAKE_VERSION"),
    "volta": (".volta/bin", ".volta/tools/image/node", ".node-version", "NODE_ENV"),
    "rustup": (".cargo/bin", ".rustup/toolchains", "rust-toolchain", "RUSTUP_TOOLCHAIN"),
}


def saying(text):
    return f"#!/bin/sh\necho {text}\n"


def advised(done):
    return re.search(r'set read = \["(.*?)"\]', done.stderr)[1]


@pytest.mark.parametrize("manager", MANAGERS)
def test_a_shim_picks_the_version_that_it_does_outside(user, manager):
    shims, versions, file, variable = MANAGERS[manager]
    user.write({f"{versions}/{n}/bin/make": saying(n) for n in "123"})
    user.write(
        {
            f"{shims}/make": SHIM.format(
                file=file, variable=variable, versions=versions, home=user.home
            )
        }
    )
    user.put_on_path(shims)
    user.write({file: "1"})
    assert user.same("make") == user.inside("make", "--read", user.home) == "1\n"
    user.write({f"src/{file}": "2"})
    assert user.same("make") == "2\n"
    user.env[variable] = "3"
    assert user.same("make") == "3\n"


@pytest.mark.slow
def test_rbenv(user):
    need("rbenv")
    user.write({f".rbenv/versions/{n}/bin/ruby": saying(n) for n in ("3.1.0", "3.2.0")})
    user.outside("rbenv rehash; rbenv global 3.2.0")
    user.put_on_path(".rbenv/shims")
    assert user.same("ruby; rbenv version").startswith("3.2.0\n")


@pytest.mark.slow
def test_mise(user):
    user.write({f".local/share/mise/installs/node/{n}.0.0/bin/node": saying(n) for n in (20, 22)})
    user.write({".config/mise/config.toml": '[tools]\nnode = "20.0.0"\n[env]\nANY = "canary"\n'})
    (user.home / ".local/bin").mkdir()
    (user.home / ".local/bin/mise").symlink_to(tool("mise"))
    user.put_on_path(".local/share/mise/shims", ".local/bin")
    user.env["MISE_OFFLINE"] = "1"
    user.outside("mise reshim")
    assert user.same("node") == "20\n"
    assert user.inside("node", "--read", user.home) == "20\n"
    user.write({"mise.toml": '[tools]\nnode = "22.0.0"\n'}, user.project)
    user.outside("mise trust")
    assert user.same("node") == "22\n"
    assert "canary" not in user.inside("cat ~/.config/mise/config.toml")


def test_a_candidate_of_sdkman_finds_its_libraries(user):
    script = '#!/bin/sh\ncat "$(dirname "$0")/../lib/version"\n'
    root = ".sdkman/candidates/gradle"
    user.write({f"{root}/8/bin/gradle": script, f"{root}/8/lib/version": "8"})
    (user.home / root / "current").symlink_to("8")
    user.put_on_path(f"{root}/current/bin")
    assert user.same("gradle") == "8"


def test_a_directory_of_any_name_on_path_gives_its_programs_and_nothing_else(user):
    user.write({"scripts/sort": saying("own"), "scripts/notes": "canary"})
    user.put_on_path("scripts")
    assert user.same("sort") == "own\n"
    assert user.inside("ls ~/scripts") == "sort\n"


def test_a_relative_directory_on_path_counts(user):
    user.write({"tools/sort": saying("own")}, user.project)
    user.env["PATH"] = f"tools:{user.env['PATH']}"
    assert user.same("sort") == "own\n"


def test_a_program_out_of_reach_is_not_replaced_by_the_next_on_path(user):
    user.write({"private/sort": saying("own")})
    (user.project / "bin").mkdir()
    (user.project / "bin/sort").symlink_to(user.home / "private/sort")
    user.put_on_path(user.project / "bin")
    done = user.attempt("sort")
    assert done.returncode == 126
    assert user.inside("sort", "--read", advised(done)) == user.outside("sort")


def test_a_denied_program_is_not_replaced_either(user):
    user.write({"bin/sort": saying("own")})
    user.put_on_path("bin")
    assert user.same("sort") == "own\n"
    user.daemon.configure('[profiles.project]\ndeny_paths = ["~/bin/sort"]')
    assert "deny_paths" in user.attempt("sort").stderr


def test_the_callers_settings_carry_over_and_its_secrets_do_not(user):
    user.env |= {"LC_ALL": "POSIX", "TZ": "Asia/Tokyo", "CFLAGS": "-O1", "OTHER": "canary"}
    user.env |= {"UV_PUBLISH_TOKEN": "canary", "PIP_INDEX_URL": "https://a:canary@example.org"}
    assert user.same("locale; date +%Z; echo $CFLAGS").endswith("JST\n-O1\n")
    assert "canary" not in user.inside("env")
    assert "CFLAGS" not in user.inside("env", profile="default")


@pytest.mark.parametrize("with_key", [False, True])
def test_the_callers_certificates_are_trusted(user, with_key):
    bundle = mocks.write_authority(user.home)
    if with_key:
        with open(bundle, "a") as file:
            file.write("-----BEGIN PRIVATE KEY-----\ncanary\n-----END PRIVATE KEY-----\n")
    with mocks.HttpMock(tls=["localhost"]) as server:
        fetch = (
            f"{need('curl')} -s https://localhost:{server.port}/",
            "--network",
            f"localhost:{server.port}",
        )
        assert user.attempt(*fetch).returncode == 60
        user.env["CURL_CA_BUNDLE"] = str(bundle)
        assert user.inside(*fetch) == "hello\n"
    assert "canary" not in user.inside("cat $CURL_CA_BUNDLE")


def install_editable(user, venv, pointer):
    source = user.home / "src/library"
    user.write({"pyproject.toml": "", ".env": "canary", "pkg/__init__.py": "print(1)"}, source)
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True)
    hook = f"import sys; MAPPING = {{'pkg': '{source}/pkg'}}\n"
    hook += "sys.path.append(MAPPING['pkg'].removesuffix('pkg'))"
    pointers = {
        "path": {"library.pth": f"{source}\n"},
        "hook": {"library.pth": "import __editable___finder\n", "__editable___finder.py": hook},
    }
    user.write(pointers[pointer], next(venv.glob("lib/*/site-packages")))
    user.put_on_path(venv / "bin")


@pytest.mark.parametrize("pointer", ["path", "hook"])
@pytest.mark.parametrize("venv", ["../../venvs/shop", ".venv"])
def test_an_editable_install_brings_its_modules_and_not_its_project(user, venv, pointer):
    install_editable(user, (user.project / venv).resolve(), pointer)
    assert user.same("python -Bc 'import pkg'") == "1\n"
    assert user.attempt("cat ~/src/library/.env").returncode


def test_an_editable_install_that_a_tool_could_have_made_needs_a_grant(user):
    user.inside("true")
    install_editable(user, user.project / ".venv", "path")
    done = user.attempt("python -Bc 'import pkg'")
    assert "ModuleNotFoundError" in done.stderr
    assert user.inside("python -Bc 'import pkg'", "--read", advised(done)) == "1\n"
