"""Runs one Python target: `MODULE NAME fuzz LIBFUZZER_FLAG...` or `... grow CORPUS SECONDS`."""

import gc
import sys
from pathlib import Path
from types import FunctionType

from tests.fuzz import growth
from tests.fuzz.target import targets

ROOT = Path(__file__).parents[2]


def fuzz(target, *arguments):
    import atheris

    for function in _functions_near(target):
        atheris.instrument_func(function)
    atheris.Setup(["fuzz", *arguments], target.check)
    atheris.Fuzz()


def _functions_near(target):
    """Those in the files that its seeds reach. Instrumenting all of sandboxd takes a minute."""
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    for seed in target.seeds:
        target.parse(seed)
    sys.setprofile(None)
    ours = {file for file in files if file.startswith(f"{ROOT}/sandboxd/")}
    functions = (one for one in gc.get_objects() if type(one) is FunctionType)
    return [one for one in functions if one.__code__.co_filename in ours]


def grow(target, corpus, seconds):
    inputs = [path.read_bytes() for path in sorted(Path(corpus).iterdir())]
    tried, slow = growth.search(target, inputs, float(seconds))
    print(f"stretched: {tried}")
    if slow:
        sys.exit(f"More than linear time, with the middle repeated: {slow}")


if __name__ == "__main__":
    module, name, step, *arguments = sys.argv[1:]
    {"fuzz": fuzz, "grow": grow}[step](targets([module])[name], *arguments)
