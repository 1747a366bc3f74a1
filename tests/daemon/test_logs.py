"""What reaches the log."""

import json
import subprocess
import sys

# The hang-up has to fall between two steps inside gRPC, so this logs as gRPC does.
_GRPC_LOGS = """
from grpc._cython import cygrpc
from sandboxd.daemon import logs

logs.start()
for error in (cygrpc.ExecuteBatchError("the caller left"), RuntimeError("a bug")):
    cygrpc._LOGGER.error("%s", error, exc_info=error)
"""


def test_a_caller_that_hangs_up_is_no_error_but_a_bug_is():
    ran = subprocess.run([sys.executable, "-c", _GRPC_LOGS], capture_output=True, check=True)
    (line,) = map(json.loads, ran.stderr.splitlines())
    assert (line["level"], line["traceback"]) == ("error", "RuntimeError: a bug")
