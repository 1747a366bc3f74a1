"""The course of a soak: ten rounds of calls under faults, and the checks between them."""

import math
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import psutil

from benchmarks.soak import calls, checks, faults
from sandboxd.base.errors import SandboxdError
from sandboxd.base.text import shorten
from tests.daemon.load import descendants
from tests.support import mcp_host
from tests.support.daemon import Daemon

ROUNDS = 10
STEADY = range(1, 8)  # the rounds that one daemon and one shared shim live through
WARM = 2  # the round after which they should have stopped growing
WARM_CALLS = 2000  # with fewer by then, memory is not judged
MAX_GROWTH = 0.1


class Soak:
    def __init__(self, stack, options):
        faults.adopt_orphans()
        stack.callback(_kill_what_is_left)
        self._options, self._daemon = options, stack.enter_context(Daemon())
        self._daemon.env["TMPDIR"] = tempfile.gettempdir()
        os.environ.clear()
        os.environ.update(self._daemon.env)  # a client starts the daemon with this
        self._web = stack.enter_context(calls.Web())
        config = partial(calls.config, self._web)
        self._faults = faults.Faults(self._daemon, config, options.seed, options.pause)
        self._callers = [
            calls.Caller(self._daemon, self._web, self._faults, has_shim=bool(number % 2))
            for number in range(options.callers)
        ]
        self._numbers = count()
        self._made, self._broken = Counter(), Counter()
        self._replies, self._ran, self._wrong = {}, set(), []

    def run(self):
        """{check: what is wrong}."""
        start, problems = time.monotonic(), {}
        self._rounds(range(STEADY.start))
        # It keeps the shared shim running. With an option, it is not among those that are killed.
        with mcp_host.Host(self._daemon, "--client=default"):
            self._rounds(range(STEADY.start, WARM + 1))
            first, small = self._at_rest(), checks.memory()
            is_warm = self._made.total() >= WARM_CALLS
            self._rounds(range(WARM + 1, STEADY.stop))
            last, large = self._at_rest(), checks.memory()
        problems["held by a running daemon, beyond the first count"] = _lines(last - first)
        growth = {
            role: f"{role}: {small[role] / 2**20:.1f} to {size / 2**20:.1f} MiB"
            for role, size in large.items()
        }
        if is_warm:
            grown = (role for role in large if large[role] > small[role] * (1 + MAX_GROWTH))
            problems[f"memory that grew by over {MAX_GROWTH:.0%}"] = [growth[one] for one in grown]
        self._rounds(range(STEADY.stop, ROUNDS))
        self._at_rest()
        ran = self._ran | set(self._web.paths) | set(os.listdir(self._daemon.project))
        problems["wrong replies"] = self._wrong
        problems["requests sent twice"] = [w for w, times in self._web.paths.items() if times > 1]
        problems["faults of the record"] = checks.unrecorded(self._daemon, self._replies, ran)
        self._daemon.stop()
        problems["left behind after a stop"] = _lines(checks.held(self._daemon))
        problems["tracebacks in the log"] = self._tracebacks()

        print(f"\n{self._made.total():,} calls in {(time.monotonic() - start) / 60:.1f} minutes")
        print("calls:", _listed(self._made))
        print("faults:", _listed(self._faults.made))
        print("calls that failed by a kill, and said so:", _listed(self._broken))
        print("memory:", "; ".join(growth.values()) + "; too few calls to judge" * (not is_warm))
        return problems

    def _rounds(self, numbers):
        options = self._options
        for number in numbers:
            turns = iter(range(options.calls // ROUNDS))
            deadline = time.monotonic() + (options.minutes or math.inf) * 60 / ROUNDS
            with (
                self._faults.striking(faults.LONG_LIVED if number in STEADY else ()),
                ThreadPoolExecutor(len(self._callers)) as pool,
            ):
                try:
                    list(pool.map(partial(self._take_turns, turns, deadline), self._callers))
                finally:
                    list(turns)  # or after Ctrl-C the pool would wait for the round's end
            made = f"{self._made.total():,} calls, {len(self._wrong)} wrong"
            print(f"round {number + 1}: {made}, {_sizes()}", flush=True)

    def _take_turns(self, turns, deadline, caller):
        for _ in turns:
            if time.monotonic() > deadline:
                return
            self._call(caller)

    def _call(self, caller, kind=None):
        word = f"w{self._options.seed}x{next(self._numbers)}"
        kind = kind or random.Random(word).choices(list(calls.MIX), calls.MIX.values())[0]
        start = time.monotonic()
        try:
            reply, is_right = kind(caller, word)
        except (SandboxdError, mcp_host.RpcError, TimeoutError) as error:
            reply, is_right = calls.Reply("error", repr(error)), False
        except (EOFError, BrokenPipeError) as error:
            said = f"the shim ended: {error} {caller.close_shim()}"
            reply, is_right = calls.Reply("error", said), False
        end = time.monotonic()
        self._made[kind.__name__] += 1
        if reply.call_id:
            self._replies[reply.call_id] = reply.outcome
        if reply.outcome == "ok":
            self._ran.add(word)
        if is_right:
            return
        said = f"{reply.text} {reply.notes}"
        if reply.outcome != "ok" and (role := self._faults.explains(start, end, said)):
            self._broken[role] += 1
        else:
            route = "shim" if caller.has_shim or kind is calls.Caller.kept_server else "client"
            shown = f"{shorten(reply.text, 300)} {reply.notes}"
            around = self._faults.during(start, end)
            self._wrong.append(f"{kind.__name__} by {route}: {reply.outcome} {shown!r}; {around}")
            print(f"wrong: {self._wrong[-1][:700]}", flush=True)  # the end may be hours away

    def _at_rest(self):
        """What is held once each kind of call has worked, with no host and nothing parked."""
        for kind in calls.MIX:
            self._call(self._callers[0], kind)
        for caller in self._callers:
            self._call(caller, calls.Caller.pipe)  # a `Client` connects at its first call
            caller.close_shim()
        mcp_host.Host(self._daemon).close()  # a new shared shim removes a killed one's socket
        self._faults.reconfigure()
        self._daemon.cli("tools")
        held = checks.held(self._daemon)
        print(f"at rest: {_sizes()}", flush=True)
        return held

    def _tracebacks(self):
        logs = self._daemon.dirs.state.glob("daemon.log*")
        found = [part[:1500] for log in logs for part in log.read_text().split("Traceback (")[1:]]
        self._daemon.dirs.log.unlink()  # or leaving the daemon's block would raise
        return found


def _kill_what_is_left():
    for process in descendants(os.getpid()):
        with suppress(psutil.Error):
            process.kill()


def _sizes():
    sizes = checks.memory().items()
    return ", ".join(f"{size / 2**20:.1f} MiB in the {role}" for role, size in sizes)


def _lines(counts):
    return [f"{number} of {what}" for what, number in counts.items()]


def _listed(counts):
    return ", ".join(f"{number:,} {what}" for what, number in counts.most_common()) or "none"
