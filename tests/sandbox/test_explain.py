"""--explain names refused files, and changes nothing."""

import pytest

pytestmark = pytest.mark.also_root


def refused(result):
    return {d.target: d.hint for d in result.report.denials if d.kind == "file"}


def test_each_refused_file_comes_with_the_line_that_allows_it(process):
    host = process.files({"secret": "", "notes/a": "", "notes/.env": ""})
    process.configure(read=[host / "notes"], deny_paths=[host / "notes/.env"])
    script = f"cd {host}/notes; cat a ../secret ../absent .env; echo >a; mkdir new"
    found = refused(process.sh(script, explain=True))
    assert "no grant changes that" in found.pop(f"{host}/notes/.env")
    assert {path: hint.partition("set ")[2] for path, hint in found.items()} == {
        f"{host}/secret": f'read = ["{host}/secret"] in the profile',
        f"{host}/notes/a": f'write = ["{host}/notes/a"] in the profile',
        f"{host}/notes/new": f'write = ["{host}/notes"] in the profile',
    }
    assert refused(process.sh(f"{script}; true")) == {}


@pytest.mark.parametrize(
    "script",
    [
        "bash -c 'ls -l /usr >/tmp/listing-$RANDOM; date; id'",
        "python3 -c 'import json, ssl, tempfile; tempfile.mkstemp()'",
        "git init -q . && git status",
        "node -e 'console.log(1)'",
        "echo 'int main(){}' >a.c && gcc a.c && ./a.out",
    ],
)
def test_ordinary_start_up_is_not_reported(process, script):
    assert refused(process.sh(script, explain=True).check()) == {}


def test_refused_syscalls_stay_refused_and_named(process):
    process.configure('syscalls.deny = ["mkdir", "mkdirat"]')
    result = process.sh("mkdir a || unshare --user true", explain=True)
    assert result.exit_code == 1
    assert {denial.target.removesuffix("at") for denial in result.report.denials} == {
        "mkdir",
        "unshare",
    }


@pytest.mark.root
def test_watching_lets_no_set_id_file_through(process):
    code = """
        made = [attempt(os.open, "a", os.O_CREAT, mode) for mode in (0o4755, 0o2755, 0o755)]
        say(made + [attempt(os.chmod, "a", mode) for mode in (0o4755, 0o2755, 0o700)])
    """
    assert process.probe(code, explain=True) == ["EPERM", "EPERM", "ok"] * 2
