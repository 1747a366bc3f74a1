"""A Python function whose code the caller brings."""

import hashlib
from dataclasses import replace
from functools import partial

from sandboxd.errors import RequestError
from sandboxd.places import Places
from sandboxd.policy.arguments import parse_object
from sandboxd.policy.config import Config
from sandboxd.policy.governed import Governed
from sandboxd.policy.invocation import check_command_line
from sandboxd.policy.profile import Profile
from sandboxd.policy.settings import shorten
from sandboxd.report import Outcome
from sandboxd.rpc.v1.function_pb2 import CallFunctionRequest
from sandboxd.sandbox.guards import Protected
from sandboxd.sandbox.inputs import check_inputs
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.spec import Preload, Spec
from sandboxd.tools.caller import Caller, Json
from sandboxd.tools.execution import execute
from sandboxd.tools.output import Output
from sandboxd.tools.tool import Call, Result, Tool

MAX_INPUT_FILES = 64
_SCRIPT = ".sandboxd/function.py"
# Not the script's own path, which a template would want to read before there is a call.
_START = ("-P", "-c", f"exec(compile(open('/scratch/{_SCRIPT}', 'rb').read(), 'runner', 'exec'))")


class FunctionTool(Tool):
    """Made for one call. `output` holds what the call produced."""

    def __init__(
        self, request: CallFunctionRequest, config: Config, places: Places, sandboxes: Sandboxes
    ) -> None:
        self.name = f"(function) {shorten(request.name, 200)}"
        self.definition = {"name": self.name}
        self.settings = Governed(sensitive=list(request.sensitive))
        # A template's view is fixed, and each input file needs another.
        self.preloads = bool(request.preload) and not request.input_files
        self.output = Output(0)
        self._request = request
        self._config = config
        self._places = places
        self._sandboxes = sandboxes

    def describe(self) -> Json:
        """For the record, and for a person who is asked to approve."""
        return {
            "arguments": parse_object(self._request.arguments_json),
            "interpreter": self._request.interpreter,
            "preload": list(self._request.preload),
            "script_sha256": hashlib.sha256(self._request.script).hexdigest(),
        }

    def profile(self, caller: Caller) -> Profile:
        request = self._request
        shipped = parse_object(request.profile_json, "the profile")
        if "secrets" in shipped:
            raise RequestError("secrets come only from a profile in the config; extend one")
        name = request.profile or "default"
        profile = self._config.profile(
            name, home=caller.home, project=caller.project, extra=shipped
        )
        if len(request.input_files) > MAX_INPUT_FILES:
            raise RequestError(f"a call takes at most {MAX_INPUT_FILES} input files")
        if request.input_files:
            check_inputs(request.input_files, profile, Protected.of(self._places, self._config))
        return replace(profile, read=(*profile.read, *request.input_files))

    def check(self, call: Call) -> None:
        if not self._request.interpreter:
            raise RequestError("name the interpreter")
        check_command_line(
            [w.encode() for w in (self._request.interpreter, *self._request.preload)], {}
        )

    async def run(self, call: Call, profile: Profile) -> Result:
        request, caller = self._request, call.caller
        python = "python3" if profile.backend == "container" else request.interpreter
        inputs = tuple(request.input_files)
        argv, preload = (python, *_START), None
        if self.preloads:
            preload = Preload(self.name, argv, tuple(request.preload))
        spec = Spec(
            profile, python, caller.search_path, caller.client, preload=preload, inputs=inputs
        )
        output = self.output = Output(profile.limits.output)
        # The next call is unlikely to name the same files.
        async with self._sandboxes.take(spec, refill=not inputs) as sandbox:
            call.usage = replace(call.usage, setup_ms=sandbox.setup_ms)
            sandbox.put_file(_SCRIPT, request.script)
            result, output.files = await execute(
                call,
                sandbox,
                argv,
                stdin=request.arguments_json or b"{}",
                readers=[
                    partial(output.stdout.read, sandbox.stdout),
                    partial(output.stderr.read, sandbox.stderr),
                ],
                max_file_bytes=output.limit,
            )
        if output.stdout.whole is None and result.outcome is Outcome.OK:
            call.denials += output.denials()
            return replace(result, outcome=Outcome.FAILED, reason="the result is too large")
        return result
