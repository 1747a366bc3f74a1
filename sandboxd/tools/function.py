"""A Python function whose code the caller brings."""

import hashlib
from dataclasses import replace

from sandboxd.audit.masking import MASK
from sandboxd.base.errors import RequestError
from sandboxd.base.report import Outcome
from sandboxd.base.text import shorten
from sandboxd.call.connection import Json
from sandboxd.call.request import Call, Caller, Permit
from sandboxd.call.result import Result
from sandboxd.call.tool import Tool
from sandboxd.config.command_template import check_command_line
from sandboxd.config.sections.gate import GateSettings
from sandboxd.parsing.arguments import parse_object
from sandboxd.policy.profile import Profile
from sandboxd.rpc.v1.function_pb2 import CallFunctionRequest
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.mounts.inputs import check_inputs
from sandboxd.sandbox.spec import Preload
from sandboxd.tools.execution import Command, Files, execute
from sandboxd.tools.output import Output

MAX_INPUT_FILES = 64
_SCRIPT = ".sandboxd/function.py"
# Not the script's own path, which a template would want to read before there is a call.
_START = ("-P", "-c", f"exec(compile(open('/scratch/{_SCRIPT}', 'rb').read(), 'runner', 'exec'))")


class FunctionTool(Tool):
    """Made for one call. `output` and `files` hold what the call produced."""

    is_confined = True

    def __init__(
        self, request: CallFunctionRequest, snapshot: ConfigSnapshot, sandboxes: Sandboxes
    ) -> None:
        self.name = f"(function) {shorten(request.name, 200)}"
        self.definition = {"name": self.name}
        self.settings = GateSettings(sensitive=list(request.sensitive))
        # A template's mounts are fixed, and each input file needs one more.
        self.preloads = bool(request.preload) and not request.input_files
        self.output = Output(0)
        self.files: Files = ()
        self.chosen_profile = request.profile or "default"
        self._request = request
        self._snapshot = snapshot
        self._sandboxes = sandboxes

    def describe(self) -> Json:
        """For the record, and for a person who is asked to approve."""
        request = self._request
        # A file's name may be the value of a sensitive argument.
        files = [MASK if request.sensitive else file.path for file in request.files]
        return {
            "arguments": parse_object(request.arguments_json),
            "interpreter": request.interpreter,
            "preload": list(request.preload),
            "script_sha256": hashlib.sha256(request.script).hexdigest(),
        } | ({"files": files} if files else {})

    def profile(self, caller: Caller) -> Profile:
        request = self._request
        shipped = parse_object(request.profile_json, "the profile")
        if "secrets" in shipped:
            raise RequestError("secrets come only from a profile in the config; extend one")
        profile = self._snapshot.config.profile(
            self.chosen_profile, home=caller.home, project=caller.project, extra=shipped
        )
        if len(request.input_files) + len(request.files) > MAX_INPUT_FILES:
            raise RequestError(f"a call takes at most {MAX_INPUT_FILES} input files")
        if request.input_files:
            check_inputs(request.input_files, profile, self._snapshot.protected)
        return replace(profile, read=(*profile.read, *request.input_files))

    def check(self, call: Call) -> None:
        if not self._request.interpreter:
            raise RequestError("name the interpreter")
        check_command_line(
            [w.encode() for w in (self._request.interpreter, *self._request.preload)], {}
        )

    async def run(self, call: Call, permit: Permit) -> Result:
        request = self._request
        python = "python3" if permit.profile.backend == "container" else request.interpreter
        argv = (python, *_START)
        output = self.output = Output(permit.profile.limits.output)
        command = Command(
            python,
            argv,
            request.arguments_json or b"{}",
            output.stdout.read,
            output.stderr.read,
            max_file_bytes=output.limit,
            files=[(_SCRIPT, request.script), *((one.path, one.content) for one in request.files)],
            preload=Preload(self.name, argv, tuple(request.preload)) if self.preloads else None,
            inputs=tuple(request.input_files),
        )
        result, self.files = await execute(self._sandboxes, call, permit, command)
        if output.stdout.whole is None and result.outcome is Outcome.OK:
            reason, denials = "the result is too large", result.denials + output.denials()
            return replace(result, outcome=Outcome.FAILED, reason=reason, denials=denials)
        return result
