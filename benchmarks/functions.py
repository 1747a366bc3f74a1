"""A sandboxed function that uses numpy, beside a new interpreter doing the same."""

import os
import subprocess
import sys
from unittest import mock

from sandboxd import sandboxed

CODE = "import numpy; assert numpy.arange(1000).sum() == 499500"


@sandboxed(preload=True)
def forked() -> None:
    import numpy

    assert numpy.arange(1000).sum() == 499500


@sandboxed
def started_anew() -> None:
    import numpy

    assert numpy.arange(1000).sum() == 499500


def run(bench):
    with bench.daemon() as daemon, mock.patch.dict(os.environ, daemon.env):
        assert "preload" in forked.run().report.enforced.layers
        contestants = {
            "sandboxd": forked,
            "sandboxd, no preload": started_anew,
            "new interpreter": lambda: subprocess.run([sys.executable, "-c", CODE], check=True),
        }
        times = bench.compare(
            "A function that uses numpy, back to back",
            contestants,
            rounds=10,
            calls=10,
            slow=list(contestants)[1:],
        )
        bench.ratio("numpy function", times, "new interpreter", at_most=1 / 5)
