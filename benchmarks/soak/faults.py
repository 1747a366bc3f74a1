"""Kills the soak's own descendants at random, and changes the config."""

import ctypes
import math
import os
import random
import re
import signal
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from tests.daemon.load import alive, descendants
from tests.support import wait_until

_PR_SET_CHILD_SUBREAPER = 36
_BACKOFF_SECONDS = 8  # for which a server that was killed while it started may be refused

# How often each strikes, and what a call that it breaks must say.
_LOST = r"sandbox (was lost|died)"
KILLS = {
    "daemon": (
        6,
        r"the daemon (went away|ended the call|stopped|did not start: it was killed by signal 9)",
    ),
    "shared shim": (4, r"the shared shim process ended"),
    "shim": (4, r"the shim ended"),
    "launcher": (4, rf"launcher|{_LOST}"),
    "supervisor's parent": (2, rf"supervisor|launcher|{_LOST}"),
    "supervisor": (6, rf"supervisor|{_LOST}"),
    "init": (6, _LOST),
    "tool": (20, r"(exit|exited with) code 137"),
}
_RELOADS = {"new config": 4, "SIGHUP": 1}
# A process that starts anew has leaked nothing yet, so these are spared while memory is watched.
LONG_LIVED = ("daemon", "shared shim")

daemons = set()  # the process ids of all so far


@dataclass
class Kill:
    role: str
    start: float
    end: float = math.inf  # when it and all that die with it were dead


def adopt_orphans():
    """The daemon and the shared shim detach themselves. This keeps them among our descendants."""
    assert not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def processes():
    """Our living descendants, by role."""
    found, roles = defaultdict(list), {}
    for process in descendants(os.getpid()):  # parents first
        with suppress(psutil.Error):
            if words := " ".join(process.cmdline()):
                role = roles[process.pid] = _role(words, roles.get(process.ppid()))
                found[role].append(process)
    daemons.update(process.pid for process in found["daemon"])
    return found


def _role(words, parent):
    if parent in ("launcher", "supervisor"):
        return "init"  # or, without namespaces, the tracer
    if parent in ("init", "tool"):
        return "tool"
    if parent == "daemon":
        if "sandboxd-launcher" in words:
            return "launcher"
        return "supervisor's parent" if "supervisor" in words else "other"
    if parent == "supervisor's parent":
        return "supervisor"
    if words.endswith("sandboxd serve"):
        return "daemon"
    if "sandboxd.shim.shared" in words:
        return "shared shim"
    return "shim" if words.endswith("sandboxd mcp") and not parent else "other"


class Faults:
    def __init__(self, daemon, config, seed, pause):
        """`config(generation)` is a config's text. Faults are `pause` seconds apart on average."""
        self.generation, self.made = 0, Counter()
        self._daemon, self._config, self._pause = daemon, config, pause
        self._chance, self._kills, self._zombies = random.Random(seed), [], set()
        self.reconfigure()

    def reconfigure(self):
        self._daemon.configure(self._config(self.generation + 1))
        self.generation += 1

    @contextmanager
    def striking(self, spared=()):
        weights = {role: often for role, (often, _) in KILLS.items() if role not in spared}
        thread = threading.Thread(
            target=self._strike, args=[weights | _RELOADS, over := threading.Event()]
        )
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def explains(self, start, end, said):
        """The role of a process that was killed during a call, if the reply says so."""
        if re.search(r"it is not tried again for \d s", said):
            start -= _BACKOFF_SECONDS
        elif re.search(r"server '\w+' did not start", said):
            start -= 1  # a call can join a start that the daemon does not yet know to be dead
        elif re.search(KILLS["shared shim"][1], said):
            start -= 1  # a host's own shim ends a moment after it
        for kill in reversed(self._kills[-500:]):
            if kill.start <= end and start <= kill.end and re.search(KILLS[kill.role][1], said):
                return kill.role
        return None

    def during(self, start, end):
        """For a wrong reply: the kills around it, with seconds from its start."""
        near = [one for one in self._kills[-500:] if one.start <= end and start - 2 <= one.end]
        return ", ".join(f"{one.role} at {one.start - start:+.2f}" for one in near) or "no kill"

    def reap(self):
        """Adopted orphans. A child that was a zombie last time too has nobody else waiting."""
        earlier, self._zombies = self._zombies, set()
        for child in psutil.Process().children():
            with suppress(psutil.Error, ChildProcessError):
                if child in earlier:
                    os.waitpid(child.pid, os.WNOHANG)
                elif child.status() == "zombie":
                    self._zombies.add(child)

    def _strike(self, weights, over):
        while not over.wait(self._chance.expovariate(1 / self._pause)):
            (fault,) = self._chance.choices(list(weights), weights.values())
            found = processes()
            with suppress(psutil.NoSuchProcess, IndexError):
                if fault == "new config":
                    self.reconfigure()
                elif fault == "SIGHUP":  # only once it listens, and so has its handler
                    listening = self._daemon.pid
                    ready = [one for one in found["daemon"] if one.pid == listening]
                    self._chance.choice(ready).send_signal(signal.SIGHUP)
                else:
                    self._kill(fault, self._chance.choice(found[fault]))
                self.made[fault] += 1
            self.reap()

    def _kill(self, role, victim):
        self._kills.append(kill := Kill(role, time.monotonic()))
        try:
            victim.kill()
            # The first thread is a zombie while the others still hold the sockets.
            wait_until(lambda: not alive([victim]) and victim.num_threads() == 1)
        except psutil.NoSuchProcess:
            pass
        finally:
            kill.end = time.monotonic()
