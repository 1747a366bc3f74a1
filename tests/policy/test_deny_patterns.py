"""A pattern of `deny_paths` matches as in gitignore(5), whatever names a tool makes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pathspec import GitIgnoreSpec

from sandboxd.base.errors import ConfigError
from sandboxd.config.config import parse
from sandboxd.policy.deny_patterns import Pattern, from_root, matcher


def lines(*texts):
    return from_root([Pattern("", text) for text in texts], ["/p"])


def joined(parts, separator, most):
    return st.lists(parts, min_size=1, max_size=most).map(separator.join)


GLOBS = joined(st.sampled_from(["a", "b", "*", "*", "?", "[ab]", r"\*"]), "", 5)
TEXTS = st.tuples(
    st.sampled_from(["", "!", "/"]),
    joined(GLOBS | st.sampled_from(["**", "a", "*"]), "/", 5),
    st.sampled_from(["", "/"]),
).map("".join)
PATHS = joined(st.text("ab*", min_size=1, max_size=4), "/", 6)


@settings(max_examples=100)
@given(st.lists(TEXTS, min_size=1, max_size=3), st.lists(PATHS, min_size=5, max_size=10))
def test_it_matches_what_pathspec_does(texts, paths):
    ours, plain = matcher(lines(*texts)), GitIgnoreSpec.from_lines(lines(*texts)).match_file
    for path in paths:
        for spelling in (f"/p/{path}", f"/p/{path}/"):
            assert ours(spelling) == plain(spelling)


@pytest.mark.parametrize(
    ("text", "path"),
    [("*a" * 12 + "*b", "a" * 250), ("*" * 80 + "b", "a" * 250), ("a/**/" * 12 + "b", "a/" * 999)],
    ids=["stars", "a run of stars", "directories"],
)
def test_a_near_miss_does_not_backtrack(text, path):
    matches = matcher(lines(text))
    assert matches(f"/p/{path}b")
    assert not matches(f"/p/{path}c")


def test_a_newline_in_a_directorys_name_does_not_uncover_a_file():
    matches = matcher(lines("*.db"))
    assert matches("/p/a\nb/c.db")
    assert not matches("/p/a\nb/c.txt")


@pytest.mark.parametrize("text", ["*.db[", "a[/x]b*"])
def test_a_pattern_that_could_hide_nothing_is_refused_and_the_advice_works(text):
    with pytest.raises(ConfigError, match=r"needs its `\]`"):
        parse(f"profiles.p.deny_paths = ['{text}']", "test")
    escaped = text.replace("[", r"\[")
    parse(f"profiles.p.deny_paths = ['{escaped}']", "test")
    assert matcher(lines(escaped))("/p/" + text.replace("*", "z"))
