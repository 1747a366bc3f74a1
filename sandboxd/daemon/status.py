"""What `sandboxd status` is told about the daemon."""

import os
import time

from sandboxd.base.report import Outcome, Report
from sandboxd.config.system_config import policy_digest
from sandboxd.daemon.daemon import VERSION, Daemon
from sandboxd.daemon.slots import Slot
from sandboxd.rpc.convert import report_to_wire, wire_text
from sandboxd.rpc.v1 import status_pb2


def status(daemon: Daemon) -> status_pb2.Status:
    now, snapshot = time.monotonic(), daemon.live_config.snapshot
    slots = daemon.slots.calls.values()
    queued = sum(slot.queued for slot in slots)
    parked = daemon.sandboxes.parked
    return status_pb2.Status(
        version=VERSION,
        pid=os.getpid(),
        uptime_seconds=now - daemon.started,
        config_path=wire_text(str(daemon.dirs.config)),
        config_error=wire_text(daemon.live_config.error),
        running_calls=len(slots) - queued,
        queued_calls=queued,
        parked_sandboxes=sum(parked.values()) + daemon.catalog.instances.parked,
        connections=len(daemon.connections),
        calls=[_in_progress(slot, now) for slot in slots],
        pools=[status_pb2.Pool(profile=name, parked=n) for name, n in sorted(parked.items())],
        policy_sha256="" if daemon.live_config.error else policy_digest(snapshot.config),
        process_layers=daemon.sandboxes.layers(snapshot),
        templates={name: wire_text(why) for name, why in daemon.sandboxes.templates.items()},
        tools=daemon.stats.to_wire(),
    )


def _in_progress(slot: Slot, now: float) -> status_pb2.CallInProgress:
    usage, hosts, denials = (call := slot.call).live.read()
    so_far = report_to_wire(Report(call.id, Outcome.UNKNOWN, usage=usage, denials=tuple(denials)))
    return status_pb2.CallInProgress(
        call_id=call.id,
        client=call.caller.client,
        tool=call.name,
        seconds=now - slot.since,
        queued=slot.queued,
        usage=so_far.usage,
        hosts=map(wire_text, hosts),
        denials=so_far.denials,
    )
