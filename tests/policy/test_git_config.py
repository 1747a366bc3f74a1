import subprocess

import pytest

from sandboxd.policy.git_config import parse
from tests.support import need

ODD = r"""
; comment
[Core] Pager = "a # b" ; rest
[remote "a.B \"c\""] url = one \
 two
[a.b]
  flag
  text = "x\ty" z
"""


def test_a_config_is_read_as_git_reads_it(tmp_path):
    (tmp_path / "config").write_text(ODD)
    listed = subprocess.check_output(
        [need("git"), "config", "-zlf", tmp_path / "config"], text=True
    )
    pairs = (one.partition("\n") for one in listed.split("\0")[:-1])
    expected = [
        (name.split(".")[0], name.split(".")[-1], value or "true") for name, _, value in pairs
    ]
    assert [(one.section, one.key, one.value) for one in parse(ODD)] == expected


@pytest.mark.parametrize("text", ["[core", '[a]b="', "[a]\nb c", "[a]b=1\rpager=x", "[a]b=\0"])
def test_what_git_might_read_otherwise_is_an_error(text):
    with pytest.raises(ValueError, match=r"syntax|control"):
        parse(text)


@pytest.mark.parametrize(
    "text", ["[core]\n\rhooksPath = x", "[core]hooksPath = x\\", '[core]a = "\nhooksPath = x']
)
def test_a_setting_is_found_in_an_odd_config_unless_strict(text):
    assert [(one.name, one.value) for one in parse(text, strict=False)] == [("core.hookspath", "x")]


@pytest.mark.parametrize(
    ("setting", "harmless"),
    [
        ("[user]name=A B", True),
        ('[branch "a"]merge=refs/heads/a', True),
        ("[pull]rebase=merges", True),
        ('[remote "a"]url=git@example.test:a', True),
        ("[anything]else=at all", True),
        ("[core]fsmonitor=./x", False),
        ("[core]sshCommand=x", False),
        ('[remote "a"]url=ext::sh', False),
        ('[submodule "a"]update=!x', False),
        ('[diff "a"]textconv=x', False),
        ("[rebase]instructionFormat=%nexec x", False),
        ("[alias]a=-c core.pager=x log", False),
        ("[alias]a=log --out''put=x", False),
        ("[http]proxy=x", False),
        ('[hook "a"]event=pre-commit', False),
    ],
)
def test_a_setting_is_harmless_only_if_it_runs_nothing(setting, harmless):
    assert [one.is_harmless for one in parse(setting)] == [harmless]
