import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.base.errors import RequestError
from sandboxd.parsing.arguments import MAX_BYTES, ArgumentError, Schema, parse_object, too_deep

TRICKY_TEXT = st.text('[]{}"\\ab', max_size=8)


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("data", "value"),
    [
        (b"", {}),
        (b" \n", {}),
        (b'\xef\xbb\xbf{"a": 1}\r\n', {"a": 1}),
        (b'{"n": 123456789012345678901234567890}', {"n": 123456789012345678901234567890}),
        (rb'{"s": "\ud83d\ude00"}', {"s": "\U0001f600"}),
        (rb'{"s": "\ud83d"}', {"s": "\ud83d"}),
        (rb'{"s": "\\ud83d"}', {"s": "\\ud83d"}),
    ],
)
def test_objects_are_read_as_they_were_meant(data, value):
    assert parse_object(data) == value


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"[1]", "must be a JSON object"),
        (b"{'a': 1}", "not valid JSON"),
        (b'{"a": "\xff"}', "not UTF-8 at byte 7"),
        (b'{"a": NaN}', "NaN is not a finite number"),
        (b'{"a": 1e999}', "1e999 is not a finite number"),
        (b'{"a": ' + b"9" * 5000 + b"}", "too many digits"),
    ],
)
def test_what_is_not_strict_json_is_refused_with_its_cause(data, cause):
    with pytest.raises(ArgumentError, match=cause):
        parse_object(data)


def test_size_and_depth_are_bounded():
    full = b'{"a":"' + b"x" * (MAX_BYTES - 8) + b'"}'
    assert parse_object(full)
    assert parse_object(nested(128))
    with pytest.raises(RequestError, match="8 MiB"):
        parse_object(full + b" ")
    for depth in (129, 1_000_000):
        with pytest.raises(RequestError, match="128 deep"):
            parse_object(nested(depth))


@given(st.lists(TRICKY_TEXT, min_size=120, max_size=135))
def test_brackets_in_strings_do_not_count_as_depth(labels):
    value = None
    for label in labels:
        value = {label: value, "more": label}
    assert too_deep(json.dumps(value).encode()) == (len(labels) > 128)


def test_faults_name_the_place_and_the_nearest_spelling():
    schema = Schema(
        {
            "properties": {"paths": {"type": "array", "items": {"type": "string"}}},
            "additionalProperties": False,
        }
    )
    assert schema.errors({"paths": ["a"]}) == []
    assert schema.errors({"paths": ["a", 2]}) == ["paths[1]: 2 is not of type 'string'"]
    assert schema.errors({"pahts": []}) == ["'pahts' is not accepted; did you mean 'paths'?"]


def test_faults_are_few_short_and_printable():
    faults = Schema({"items": {"type": "integer"}}).errors(["\x1b[2J" * 10_000] * 1000)
    assert len(faults) == 5
    assert all(len(fault) < 1000 and fault.isprintable() for fault in faults)


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "anything.json").write_text("{}")
    (fault,) = Schema({"$ref": (tmp_path / "anything.json").as_uri()}).errors(1)
    assert "cannot be applied" in fault
    assert Schema({"$ref": "#/$defs/a", "$defs": {"a": {}}}).errors(1) == []


def test_a_schema_may_name_its_dialect():
    draft7 = {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]}
    assert Schema(draft7).errors(["a", 1]) == []
    assert Schema(draft7).errors([1]) == ["[0]: 1 is not of type 'string'"]
