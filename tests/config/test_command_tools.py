"""The `[tools.NAME]` section, and the command line that a call makes of it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.base.errors import ConfigError, RequestError
from sandboxd.config.command_template import check_command_line
from sandboxd.config.config import parse
from sandboxd.parsing.arguments import ArgumentError

STRING = 'arguments.a = { type = "string" }'


def tool(command, rest=STRING):
    return parse(f"[tools.t]\ncommand = {json.dumps(command)}\n{rest}", "test.toml").tools["t"]


def render(settings, project="/work/p", **arguments):
    settings.check(arguments)
    return settings.render(arguments, home="/home/u", project=project)


@given(
    st.lists(st.sampled_from(["{a}", "{project}", "{{", "}}", "-", " ", "$(x)", "\n", "'", "~"]))
)
def test_a_value_stays_one_word_and_is_never_read_again(pieces):
    value = "".join(pieces)
    settings = tool(["echo", "--a={a}", "--", "{a}"], f'stdin = "<{{a}}>"\n{STRING}')
    invocation = render(settings, a=value)
    assert invocation.argv == ["echo", f"--a={value}", "--", value]
    assert invocation.stdin == f"<{value}>".encode()


def test_a_value_cannot_become_an_option_unless_the_author_allows_it():
    two = f'{STRING}\narguments.b = {{ type = "string", default = "" }}'
    for command in (["ls", "{a}"], ["ls", "{a}.txt"], ["ls", "{b}{a}"], ["ls", "{a}", "--"]):
        assert render(tool(command, two), a="r-f").argv
        with pytest.raises(ArgumentError, match="must not start with '-'"):
            render(tool(command, two), a="-rf")
    assert render(tool(["ls", "{a}"], f'allow_options = ["a"]\n{STRING}'), a="-l").argv[1] == "-l"
    assert render(tool(["ls", "{project}/{a}"]), a="-l").argv[1] == "/work/p/-l"


def test_an_array_becomes_a_word_for_each_item():
    settings = tool(["ls", "{a}"], 'arguments.a = { type = "array" }')
    assert render(settings, a=["x y", 2]).argv == ["ls", "x y", "2"]
    assert render(settings, a=[]).argv == ["ls"]
    with pytest.raises(ArgumentError, match="must not start"):
        render(settings, a=["x", "-l"])


def test_other_values_are_spelt_as_json_and_defaults_are_filled_in():
    settings = tool(
        ["~/bin/x", "{n}", "{flag}", "{o}", "{{n}}"],
        """arguments.n = { type = "integer" }
        arguments.flag = { type = "boolean", default = true }
        arguments.o = { type = "object", default = { k = "é" } }""",
    )
    assert render(settings, n=5.0).argv == ["/home/u/bin/x", "5", "true", '{"k": "é"}', "{n}"]
    assert settings.input_schema["required"] == ["n"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "'a' is a required property"),
        ({"a": 1}, "a: 1 is not of type 'string'"),
        ({"a": "", "b": 1}, "'b' is not accepted"),
        ({"a": "x\0"}, "a: must not contain a NUL"),
        ({"a": "x" * 131072}, "128 KiB"),
    ],
)
def test_bad_arguments_say_what_to_change(arguments, cause):
    with pytest.raises(ArgumentError, match=cause):
        render(tool(["echo", "{a}"]), **arguments)


def test_a_command_line_is_bounded_as_a_whole():
    with pytest.raises(ArgumentError, match="1 MiB"):
        render(tool(["echo", "{a}"], 'arguments.a = { type = "array" }'), a=["x" * 999] * 2000)


def test_a_tool_that_needs_a_project_says_so():
    with pytest.raises(RequestError, match="--project"):
        render(tool(["ls", "{project}"], ""), project=None)


def test_the_words_that_a_template_is_given_hold_nothing_of_a_call():
    assert tool(["python3", "{project}/x.py", "--a={a}", "-v"]).fixed_words == 2
    assert tool(["python3", "-"]).fixed_words == 2


def test_a_reference_keeps_meaning_its_own_arguments_schema():
    schema = 'arguments.a = { "$ref" = "#/$defs/n", "$defs" = { n = { type = "integer" } } }'
    assert render(tool(["echo", "{a}"], schema), a=1).argv == ["echo", "1"]
    with pytest.raises(ArgumentError, match="not of type 'integer'"):
        render(tool(["echo", "{a}"], schema), a="1")


@pytest.mark.parametrize(
    ("command", "rest", "cause"),
    [
        ("wc -l", "", "write a list of words"),
        (["{a}"], STRING, "no argument may choose"),
        (["$HOME/x"], "", "are not expanded"),
        (["x", "{pth}"], 'arguments.path = { type = "string" }', "did you mean '{path}'"),
        (["awk", "{ print }"], "", "for literal braces"),
        (["x"], 'arguments.a = { type = "strng" }', "did you mean 'string'"),
        (["x"], 'arguments.a = { type = "string", patern = "x" }', "did you mean 'pattern'"),
        (["x"], 'arguments.a = { type = "string", required = true }', "unless it has a default"),
        (["x"], 'arguments.a = { type = "integer", default = "1" }', "not of type 'integer'"),
        (["x"], 'arguments.a = { "$ref" = "https://schema.test/a" }', "none is ever fetched"),
        (["x"], 'arguments.project = { type = "string" }', "another name"),
        (["x"], 'output_schema = { type = "array" }', 'type = "object"'),
        (["x"], f'allow_options = ["b"]\n{STRING}', "unknown argument 'b'"),
        (["x"], 'preload = ["scikit-learn"]', "not a module's name"),
        (["x"], 'profile = "defualt"', "did you mean 'default'"),
    ],
)
def test_a_wrong_tool_is_refused_at_load_with_its_place(command, rest, cause):
    with pytest.raises(ConfigError) as refusal:
        tool(command, rest)
    assert cause in str(refusal.value)
    assert "test.toml" in str(refusal.value)
    assert "tools.t" in str(refusal.value)


def test_built_in_tools_can_be_changed_or_switched_off():
    text = '[tools.run_shell]\nenabled = false\n[tools.run_python]\nprofile = "project"'
    tools = parse(text, "test.toml").tools
    assert list(tools) == ["run_python"]
    assert tools["run_python"].profile == "project"
    assert render(tools["run_python"], code="1").stdin == b"1"


@pytest.mark.parametrize(
    ("argv", "env", "cause"),
    [
        ([b"a\0"], {}, "NUL"),
        ([b"a"], {"A": "\0"}, "NUL"),
        ([b"a"], {"A=B": ""}, "name"),
        ([b"x" * 131072], {}, "128 KiB"),
        ([b"x" * 999] * 2000, {}, "1 MiB"),
    ],
)
def test_an_ad_hoc_command_that_the_kernel_would_refuse_is_refused_first(argv, env, cause):
    check_command_line([b"x" * 131071, b"\xff"], {"A": "="})
    with pytest.raises(RequestError, match=cause):
        check_command_line(argv, env)
