from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.base.errors import ConfigError, RequestError
from sandboxd.cli._times import parse_time
from sandboxd.config.config import parse
from sandboxd.config.files import read_text
from sandboxd.parsing.units import format_duration, format_size, parse_duration, parse_size

CLEAN = '''\
[profiles.repo]
read = ["~/café"]
network = ["api.example.org"]
limits = { time = "30s", memory = "512MiB" }

[tools.count]
description = """Counts
lines."""
command = ["wc", "-l"]
profile = "repo"
'''


def refusal(text):
    with pytest.raises(ConfigError) as caught:
        parse(text, "my.toml")
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("netwrok = []", "profiles.p.netwrok: unknown key; did you mean 'network'?"),
        ('memory = "1G"', "did you mean 'limits.memory'?"),
        ('backend = "containr"', "profiles.p.backend: unknown value 'containr'; did you mean 'con"),
        ('backend = "container"', "profiles.p.backend: a container needs an image"),
        ('image = "python:3"', 'profiles.p.image: has no effect without backend = "container"'),
        ('extends = "projct"', "unknown profile 'projct'; did you mean 'project'?"),
        ('extends = "p"', "profiles form a cycle: p -> p"),
        ('read = "~/notes"', "profiles.p.read: must be a list"),
        ('read = ["/a", "notes"]', "profiles.p.read[1]: 'notes' is not an absolute path"),
        ('read = ["$HOME/notes"]', "variables such as $HOME are not expanded"),
        ('read = ["~/*.pem"]', "wildcards are not expanded"),
        ('deny_paths = ["../*.pem"]', "a pattern cannot hold `..`"),
        ('deny_paths = ["!"]', "would match nothing"),
        ('read = ["{projet}"]', "did you mean '{project}'?"),
        ('read = ["/a\\u0000"]', "NUL"),
        ('network = ["https://a.test/x"]', "not a URL: write 'a.test'"),
        ('syscalls.allow = ["ptrce"]', "did you mean 'ptrace'?"),
        ('syscalls.deny = ["execve"]', "no sandbox can start without it"),
        ("limits.memory = 512", 'give a unit, as in "512MiB"'),
        ('limits.memory = "1,5G"', "can be read in two ways"),
        ('limits.time = "1:30"', "can be read in two ways"),
        ('limits.time = "5 minuts"', "did you mean 'minutes'?"),
        ("limits.time = nan", "must be more than zero"),
        ("limits.memory = inf", "at most"),
        ("limits.processes = true", "must be a whole number"),
        ("env.DEBUG = true", "must be a string, in quotes"),
        ("limits.time = 30s", "text needs quotes"),
        ("read = [\u201c/a\u201d]", "curly (smart) quotes"),
        ("read = []\rwrite = []", "carriage return alone"),
        ('workdir =\xa0"/a"', "no-break space"),
        ('workdir = "C:\\Users"', "not valid TOML"),
        ("[profiles.p]", "set twice"),
        ("// a comment", "# before a comment"),
        ('env."\\u001b[2J" = 1.5', 'profiles.p.env."\\u001b[2J": must be a string'),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_cause(line, message):
    said = refusal(f"# a comment\n[profiles.p]\n{line}\n")
    assert said.startswith("my.toml:3: ")
    assert message in said
    assert said.isprintable()


def test_several_mistakes_are_named_at_once_up_to_a_bound():
    lines = refusal("\n".join(f"profiles.p{n}.raed = []" for n in range(500))).split("\n")
    assert [line.split(":")[1] for line in lines[:-1]] == [str(n) for n in range(1, 11)]
    assert lines[-1] == "and more errors after these"


def test_a_hosts_json_config_is_not_mistaken_for_toml():
    assert "write [tables]" in refusal('{\n "mcpServers": {}\n}')


@pytest.mark.parametrize("url", ['"http://me:hunter2@proxy:99999"', "http://me:hunter2@proxy"])
def test_a_proxys_password_is_not_quoted(url):
    assert "hunter2" not in refusal(f"[proxy]\nurl = {url}\n")


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 5000 + "]" * 5000, "a." * 50_000 + "a = 1", "a." * 40 + "a = 1"],
    ids=["lists", "keys", "few keys"],
)
def test_deep_nesting_is_refused(text):
    assert "nested more than 32 deep" in refusal(text)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace(" = ", "\t=\t").replace("]\n", "]  # why\n"),
        CLEAN.replace("api.example.org", " API.Example.org. ").replace("512MiB", "0.5 gb"),
        CLEAN.replace("café", "café/").replace('"30s"', "30"),
    ],
)
def test_a_config_as_people_save_it_means_the_same(saved, tmp_path):
    def meaning(text):
        (tmp_path / "my.toml").write_bytes(text.encode())
        config = parse(read_text(tmp_path / "my.toml"), "my.toml")
        return config.profile("repo", home="/h", project=None), config.tools["count"].description

    assert meaning(saved) == meaning(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [(CLEAN.encode("utf-16"), "is not UTF-8"), (b"#" * (4 * 1024**2 + 1), "limit of 4 MiB")],
    ids=["utf-16", "large"],
)
def test_a_file_that_cannot_be_read_says_why(content, message, tmp_path):
    (tmp_path / "my.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_text(tmp_path / "my.toml")


@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text("[]{}\"'=.,#\\\n1a é", max_size=4))
def test_a_damaged_config_is_read_or_refused_but_never_crashes(start, length, inserted):
    try:
        said = parse(CLEAN[:start] + inserted + CLEAN[start + length :], "my.toml").document.source
    except ConfigError as error:
        said = str(error)
    assert said.startswith("my.toml")


@pytest.mark.parametrize("text", ["1.5G", "1536 MiB", "1536m", "1.5 gigabytes", "1G 512M", 3 << 29])
def test_sizes_are_read_as_people_write_them(text):
    assert parse_size(text) == 3 << 29


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5 Hours", "1 hour and 30 min", "5400", 5400])
def test_durations_are_read_as_people_write_them(text):
    assert parse_duration(text) == 5400


@given(st.integers(1, 2**31))
def test_what_is_printed_reads_back(number):
    assert parse_size(format_size(number)) == parse_duration(format_duration(number)) == number


@pytest.mark.parametrize("text", ["3M", "3 M", "1Y6M", "1y 6m", "1 year and 6m", "3m 2d", "1h30M"])
def test_a_unit_that_could_be_months_or_minutes_is_refused(text):
    with pytest.raises(ConfigError, match="months or minutes"):
        parse(f'[daemon]\naudit_max_age = "{text}"', "my.toml")
    with pytest.raises(RequestError, match="months or minutes"):
        parse_time(text, datetime.now())


@pytest.mark.parametrize("key", ["audit_max_age", "changes_max_age"])
def test_a_retention_needs_a_unit_that_cannot_be_mistaken(key):
    for value, cause in (('"3m"', "months or minutes"), ("90", "days or seconds")):
        with pytest.raises(ConfigError, match=cause):
            parse(f"daemon.{key} = {value}", "my.toml")
    for value, seconds in (('"3min"', 180), ('"90s"', 90), ("86400", 86400)):
        assert getattr(parse(f"daemon.{key} = {value}", "my.toml").daemon, key) == seconds


@pytest.mark.parametrize(
    ("text", "days"),
    [
        *((text, 365) for text in ("12 months", "12mo", "12 Mths", "1yr", "1Y", "1 year")),
        ("1 year and 6 months", 547.5),
        ("2 wks", 14),
        ("1 day, 720 MIN", 1.5),
        ("1y 1d 720m", 366.5),
    ],
)
def test_config_and_options_share_one_grammar_with_months_and_years(text, days):
    assert parse_duration(text) == days * 86400
    now = datetime.now().astimezone()
    assert now - parse_time(f"{text} ago", now) == timedelta(days=days)


@pytest.mark.parametrize("size", [1.5, "2.5", "1,5G", "8Mbit"])
def test_an_unclear_size_is_refused(size):
    with pytest.raises(ValueError, match=r"unit|two ways"):
        parse_size(size)
