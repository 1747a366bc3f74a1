import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.launcher.spec import decode, encode

numbers = st.integers(-1, 2**64)
paths = st.binary(max_size=20).map(os.fsdecode)
pairs = st.tuples(numbers, numbers)
binds = st.fixed_dictionaries(
    {
        **dict.fromkeys(("target", "source", "overlay"), paths),
        **dict.fromkeys(("identity", "owner"), st.none() | pairs),
        "origin": st.sampled_from(["host", "blank", "same"]),
        "access": st.sampled_from(["read", "write", "device"]),
        "mode": numbers,
    }
)
specs = st.fixed_dictionaries(
    {
        "user": st.fixed_dictionaries(
            dict.fromkeys(("uid", "gid", "host_uid", "host_gid"), numbers)
        ),
        "directories": st.lists(paths, max_size=3),
        "links": st.dictionaries(paths, paths, max_size=3),
        "files": st.dictionaries(paths, st.binary(max_size=20), max_size=3),
        "binds": st.lists(binds, max_size=3),
        "scratch_bytes": numbers,
        "ports": st.lists(numbers, max_size=3),
        "rlimits": st.dictionaries(numbers, pairs, max_size=3),
        "landlock_abi": numbers,
        "filter": st.binary(max_size=20),
        "template": st.booleans(),
    }
)


@given(specs)
def test_any_spec_arrives_as_it_was_sent(spec):
    assert decode(encode(spec)) == spec


def fields(*words):
    return b"".join(len(word).to_bytes(4, "little") + word for word in words)


def test_the_documented_format_is_read_and_an_unknown_record_is_refused():
    known = fields(*b"sandbox 1 2 3 4 4096 6 0 bpf link /bin usr/bin port 443".split())
    spec = decode(known)
    assert (spec["user"]["host_gid"], spec["filter"]) == (4, b"bpf")
    assert (spec["links"], spec["ports"]) == ({"/bin": "usr/bin"}, [443])
    with pytest.raises(ValueError, match="unknown record"):
        decode(known + fields(b"restrict", b"more"))
