"""Checking a function's result against its type hint."""

import dataclasses
import json
import tracemalloc

import pytest

from sandboxd.client.functions.values import Values


@dataclasses.dataclass
class Row:
    cells: list[int]
    default: dict = dataclasses.field(default_factory=dict)


def returning(hint):
    def function() -> hint: ...

    return Values(function)


WORDS = [f"w{number}" for number in range(20_000)]


@pytest.mark.parametrize(
    ("hint", "wrong", "right"),
    [
        (list[int], WORDS, [1]),
        (set[int], WORDS, [1]),
        (tuple[int, ...], WORDS, [1]),
        (dict[str, list[int] | None], {"a": WORDS}, {"a": [1]}),
        (list[Row], [{"cells": WORDS}], [{"cells": [1]}]),
    ],
)
def test_a_result_with_many_wrong_items_takes_little_of_the_callers_memory(hint, wrong, right):
    values, data = returning(hint), json.dumps([wrong]).encode()
    assert values.decode(json.dumps([right]).encode())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="valid integer"):
            values.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 20 * len(data)
    finally:
        tracemalloc.stop()
