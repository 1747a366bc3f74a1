"""Which of an author's code goes into the sandbox."""

import ast

import pytest

from sandboxd.client.functions.source_bundle import SourceBundle
from sandboxd.client.functions.statements import Module

STAYS_OUT = """
import os, tomllib
KEY = os.environ["KEY"]; server = Server(KEY)
@server.tool()
def other(): return KEY
server.add_tool(f)
if __name__ == "__main__":
    X = "from the command line"
"""


@pytest.mark.parametrize(
    "source",
    [
        "X = 1; Y = 2\nX += 1\ndef f(): return X",
        "X = {}\nfor n in range(3):\n    X[n] = n\nX.update(a=1)\ndef f(): return X",
        "X = None\ndef load():\n    global X\n    X = 5\nload()\ndef f(): return X",
        "X = []\ndef fill(into): into.append(1)\nfill(X)\ndef f(): return X",
        "X = []\ndef note(g):\n    X.append(g.__name__)\n@note\ndef a(): pass\ndef f(): return X",
        "try:\n    import absent as m\nexcept ImportError:\n    import math as m\nf = lambda: m.pi",
        "from math import *\ndef f(): return tau",
        "N = 3\nclass A:\n    N = N\n    def m(self): return [N for _ in 'a']\nf = A().m",
        "KEY = 'module'\ndef f(KEY='own'): return KEY",
        "from functools import singledispatch\n@singledispatch\ndef g(x): return 0\n"
        "@g.register(\n    int,\n)\ndef _(x): return 1\ndef f(): return g(1)",
        "from __future__ import annotations\nfrom typing import get_type_hints\nclass A: pass\n"
        "def f(a: list['A'] = 0): return get_type_hints(f)['a'].__args__[0].__name__",
        "T = '''a\n\x0c\u2028b'''\nmatch T:\n    case str(U): pass\ndef f(): return U",
    ],
)
def test_a_function_gets_what_it_depends_on_and_nothing_else(source):
    module = Module(f"{source}\n{STAYS_OUT}", "served.py", lambda _: False)
    list(module.want("f"))
    whole, part = {"__name__": "served"}, {"__name__": "served"}
    exec(source, whole)
    exec(module.source(), part)
    assert part["f"]() == whole["f"]()
    assert not part.keys() & {"KEY", "server", "other", "os", "tomllib", "Y"}


def test_what_is_kept_stays_on_its_line():
    module = Module("A = 1\nB = (\n2)\n\n@ours\n@B\ndef f():\n    pass\n", "x", is_ours)
    list(module.want("f"))
    assert module.source() == "\nB = 2\n\n\n\n@B\ndef f():\n    pass\n"


def is_ours(decorator):
    return ast.unparse(decorator) == "ours"


def test_own_modules_are_sent_in_part_and_libraries_only_named(author):
    served = author(
        """
        from .settings import SCALE
        def f():
            import numpy.linalg
            from . import lazy
            return SCALE, lazy.x
        """,
        {
            "app/__init__.py": "from .settings import TOKEN",
            "app/settings.py": "TOKEN = 'hunter2'\nSCALE = 2",
            "app/lazy.py": "raise SystemExit('this ran on the host')",
            "app/unused.py": "",
        },
        name="app.served",
    )
    shipment = SourceBundle(served.f, lambda _: False)
    assert shipment.sources().keys() == {"app", "app.served", "app.settings", "app.lazy"}
    assert "hunter2" not in str(shipment.sources())
    assert shipment.libraries == ["numpy", "numpy.linalg"]


def test_the_packages_above_a_module_come_along_empty(author):
    served = author("def f(): pass", {"app/__init__.py": "TOKEN = 1"}, name="app.plain.served")
    sources = SourceBundle(served.f, lambda _: False).sources()
    assert (sources["app"][1], sources["app.plain"][1]) == ("\n", "\n")
