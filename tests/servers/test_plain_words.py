"""Splitting a shell command that is only words."""

from sandboxd.config.command_template import MAX_WORD
from sandboxd.servers.packages.command_line import plain_words


def test_a_script_that_is_too_long_to_run_is_not_split():
    script = "a".ljust(MAX_WORD)
    assert plain_words(script) == ["a"]
    assert plain_words(script + " ") is None
