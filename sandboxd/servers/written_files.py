"""Tells the caller what became of the files that a server's call wrote outside its grants."""

import anyio

from sandboxd.base.pathnames import is_within
from sandboxd.base.text import printable
from sandboxd.call.result import Result
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.servers import false_leads
from sandboxd.servers.launch import Launch
from sandboxd.servers.outputs import Outputs

_MAX_MENTIONED, _MAX_SAID = 1024, 65536


class WrittenFiles:
    """Of one instance. A file that stays in the sandbox is mentioned only once."""

    def __init__(self, launch: Launch, sandbox: Sandbox, outputs: Outputs) -> None:
        self._launch, self._sandbox, self._outputs = launch, sandbox, outputs
        self._mentioned: set[str] = set()

    async def hand_over(
        self, result: Result, call_id: str, since_ns: int, *, is_kept: bool
    ) -> list[str]:
        """Copies out the files that the call or its result names. Returns the notes for the caller.

        `is_kept`: the instance lasts for a connection.
        """
        outputs, plan = self._outputs, self._sandbox.plan.mount_plan
        notes = await anyio.to_thread.run_sync(outputs.deliver) if outputs.awaited else []
        if not (written := self._written_since(since_ns)):
            return notes
        said = "\n".join(one[:_MAX_SAID] for one in false_leads.said(result)[:16])
        saved = await anyio.to_thread.run_sync(outputs.save_named, written, said, call_id)
        notes += [
            printable(f"{path} is only in the sandbox; the user has a copy at {copy}")
            for path, copy in saved.items()
        ]
        unnamed = [path for path in written if path not in saved]
        stored = {path: at for path in unnamed if (at := plan.private.kept_at(path, plan.table))}
        workdir, home = self._launch.profile.workdir, self._launch.caller.home
        in_project = {path for path in stored if workdir != home and is_within(path, workdir)}
        for path in sorted(in_project - self._mentioned)[:3]:
            self._mentioned.add(path)
            notes.append(
                printable(f"{path} is only in the server's own copy, at {'/'.join(stored[path])}")
            )
        temporary = "/tmp/" if is_kept else ()  # which a kept server goes on using
        lost = {path for path in unnamed if not (path in stored or path.startswith(temporary))}
        note = self._about_lost(sorted(lost - self._mentioned), is_kept)
        return [*notes, note] if note and not result.reason else notes

    def _written_since(self, since_ns: int) -> list[str]:
        plan, awaited = self._sandbox.plan.mount_plan, self._outputs.awaited
        private = plan.private.sources if self._launch.private else {}
        changed = self._sandbox.handles.scratch.changed(
            since_ns, tmp=plan.table.at("/tmp") is None, more=list(reversed(private))
        )
        return [
            path
            for path in changed
            if not (plan.table.at(path) or any(is_within(path, one) for one in awaited))
        ]

    def _about_lost(self, files: list[str], is_kept: bool) -> str | None:
        if not files:
            return None
        self._mentioned.update(files[: _MAX_MENTIONED - len(self._mentioned)])
        named = ", ".join(map(printable, files[:5])) + (" and more" if files[5:] else "")
        when = "will be discarded when the connection ends" if is_kept else "was discarded"
        fix = 'give the server a `write` grant, or `state = true` and `env.HOME = "/state"`'
        if self._launch.is_kept and not is_kept:
            fix += "; only an MCP host's connection keeps a sandbox"
        return f"what this call wrote in the sandbox {when}: {named}. To keep files, {fix}"
