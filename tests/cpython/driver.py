"""Runs one module of CPython's tests under regrtest, and prints a JSON line for each event.

Standard input says which: {"module": NAME, "only": [ID...] or null, "skip": [PATTERN...],
"seconds": the limit for one test}. What the tests print goes to standard error.
"""

import faulthandler
import fcntl
import json
import os
import sys
import traceback
from fnmatch import fnmatchcase
from unittest.case import _SubTest


def main():
    from test import support
    from test.libregrtest import main as regrtest
    from test.support.testresult import RegressionTestResult

    order, pid = json.load(sys.stdin), os.getpid()
    events, log = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 200) for fd in (1, 2))
    os.dup2(2, 1)
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(null)

    def tell(test, result, detail=""):
        if os.getpid() == pid:
            name = (test.test_case if isinstance(test, _SubTest) else test).id()
            os.write(events, json.dumps([name, result, detail[-1500:]]).encode() + b"\n")

    def failed(test, error):
        if error:
            tell(test, "failed", "".join(traceback.format_exception(*error)))

    def started(test):
        tell(test, "crashed")  # until it says otherwise
        faulthandler.dump_traceback_later(order["seconds"], exit=True, file=log)

    def watch(name, listener):
        original = getattr(RegressionTestResult, name)

        def method(self, *arguments):
            listener(*arguments)
            return original(self, *arguments)

        setattr(RegressionTestResult, name, method)

    watch("startTest", started)
    watch("addSuccess", lambda test: tell(test, "passed"))
    watch("addExpectedFailure", lambda test, _: tell(test, "passed"))
    watch("addUnexpectedSuccess", lambda test: tell(test, "failed", "unexpected success"))
    watch("addSkip", lambda test, why: tell(test, "skipped", str(why)))
    watch("addError", failed)
    watch("addFailure", failed)
    watch("addSubTest", lambda test, _, error: failed(test, error))

    skipped = set(order["skip"])
    patterns = [one for one in skipped if "*" in one]

    def is_wanted(test):
        name = test.id()
        if name in skipped or any(fnmatchcase(name, pattern) for pattern in patterns):
            return False
        return order["only"] is None or name in order["only"]

    support.match_test = is_wanted
    sys.argv[1:] = ["--verbose", f"--tempdir={os.getcwd()}", order["module"]]
    if order["module"] == "test_socketserver":  # it asks for the network, and uses only loopback
        sys.argv.insert(1, "--use=network")
    try:
        regrtest()
    except SystemExit:
        if os.getpid() == pid:
            os.write(events, b"null\n")
        raise


if __name__ == "__main__":
    main()
