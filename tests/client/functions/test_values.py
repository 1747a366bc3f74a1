"""Checking a function's result against its type hint."""

import dataclasses
import json
import tracemalloc
from typing import Annotated

import pytest
from pydantic import Field

from sandboxd.client.functions.values import Values


@dataclasses.dataclass
class Row:
    cells: list[int]
    default: Annotated[dict, Field(default={"type": "list"})]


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


def test_a_default_that_looks_like_a_schema_stays_as_it_is():
    assert returning(Row).decode(b'[{"cells": []}]') == Row([], {"type": "list"})
