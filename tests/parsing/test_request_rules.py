import posixpath
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.config.sections.network import NetworkSettings
from sandboxd.parsing.request_rules import RequestRule, normalise_path

PIECES = ["/", "/", "a", "b", ".", "..", "%2e", "%2F", "%252e", "%252f", "%5c", "\\", ";", "%20"]
PATHS = st.lists(st.sampled_from([*PIECES, "%61", "%", "%00", "#"]), max_size=8).map("".join)
SEGMENTS = st.lists(st.sampled_from(["a", "b", "ab"]), max_size=3)
RULES = st.builds(
    lambda method, segments, end: RequestRule.parse(f"{method} /{'/'.join(segments + end)}"),
    st.sampled_from(["GET", "GET,PUT", "*"]),
    st.lists(st.sampled_from(["a", "b", "*", "a*"]), max_size=2),
    st.sampled_from([[], ["**"]]),
)


def normalised(path):
    try:
        return normalise_path(path)
    except ValueError:
        return None


def readings(path):
    """Where servers of several habits would take the path."""
    for decoded in (path, unquote(path), unquote(unquote(path))):
        for reading in (decoded, decoded.replace("\\", "/"), re.sub(";[^/]*", "", decoded)):
            yield posixpath.normpath(reading)


@given(PATHS)
def test_a_normalised_path_stays_as_it_is(rest):
    if path := normalised(f"/{rest}"):
        assert normalise_path(path) == path
        assert not {".", ".."} & set(path.split("/"))


@settings(max_examples=500)
@given(PATHS)
def test_no_server_reads_a_matching_path_as_outside_the_prefix(rest):
    path = normalised(f"/a/b/{rest}")
    if path and RequestRule.parse("GET /a/b/**").matches("GET", path):
        assert all(f"{reading}/".startswith("/a/b/") for reading in readings(path))


@settings(max_examples=500)
@given(PATHS)
def test_no_server_reads_a_star_as_more_or_less_than_one_segment(middle):
    path = normalised(f"/a/{middle}/b")
    if path and RequestRule.parse("GET /a/*/b").matches("GET", path):
        assert all(re.fullmatch("/a/[^/]+/b", reading) for reading in readings(path))


@given(RULES, RULES, st.sampled_from(["GET", "PUT", "POST"]), SEGMENTS)
def test_a_rule_matches_all_that_a_rule_it_covers_does(wide, narrow, method, segments):
    path = "/" + "/".join(segments)
    if wide.covers(narrow) and narrow.matches(method, path):
        assert wide.matches(method, path)


@pytest.mark.parametrize(
    ("rule", "request_line", "matches"),
    [
        ("GET /a/**", "GET /a", True),
        ("GET /a/**", "GET /a/b/c/", True),
        ("GET /a/**", "GET /a/group%2Fproject", True),
        ("GET /a/**", "GET /ab", False),
        ("GET /a/**", "GET /A/b", False),
        ("GET /a/**", "HEAD /a/b", False),
        ("get, head /a", "HEAD /a", True),
        ("GET /a", "GET /a/", False),
        ("* /a/*.git", "POST /a/b.git", True),
        ("GET /a/*", "GET /a/", False),
        ("GET /a/*", "GET /a/b/c", False),
        ("GET /[ab]*", "GET /a", False),
        ("GET /é", "GET /%c3%a9", True),
    ],
)
def test_rules_match_as_documented(rule, request_line, matches):
    method, path = request_line.split()
    assert RequestRule.parse(rule).matches(method, normalise_path(path)) == matches


def test_the_most_exact_entry_for_a_host_decides():
    requests = {"*": ["GET /**"], "*.api.test": ["PUT /**"], "shut.api.test": []}
    policy = NetworkSettings(requests=requests).network_policy()
    allowed = {
        host: [m for m in ("GET", "PUT") if policy.decide_request(host, 443, m, "/").allowed]
        for host in ("www.test", "a.api.test", "shut.api.test")
    }
    assert allowed == {"www.test": ["GET"], "a.api.test": ["PUT"], "shut.api.test": []}
