"""The `@sandboxed` decorator, and its call to the daemon."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, wraps
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, Unpack, cast, overload

import anyio

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.paths import Dirs
from sandboxd.base.report import Outcome, Report
from sandboxd.base.text import printable
from sandboxd.client import requests
from sandboxd.client.connector import AnyConnector, Connector, cancelled_on_exit, connector_for
from sandboxd.client.functions import runner
from sandboxd.client.functions.source_bundle import SourceBundle
from sandboxd.client.functions.uploads import Uploads
from sandboxd.client.functions.values import Values
from sandboxd.client.remote.target import RemoteOptions, Target, check_names
from sandboxd.client.results import ToolError, failure
from sandboxd.rpc.convert import report_from_wire
from sandboxd.rpc.v1.function_pb2 import CallFunctionRequest
from sandboxd.rpc.v1.function_pb2_grpc import FunctionServiceStub

F = TypeVar("F", bound=Callable[..., Any])

# Each SDK shows the model the text of its own ToolError only.
_SDK_ERRORS = (
    "mcp.server.mcpserver.exceptions",
    "mcp.server.fastmcp.exceptions",
    "fastmcp.exceptions",
)
_MAX_MESSAGE = 4000


@dataclass(frozen=True)
class FunctionResult:
    value: Any
    files: dict[str, bytes]  # what was left in /scratch/out
    report: Report


@overload
def sandboxed(function: F, /) -> F: ...
@overload
def sandboxed(
    *,
    profile: str | Mapping[str, Any] = ...,
    preload: bool | Sequence[str] = ...,
    sensitive: Sequence[str] = ...,
    client: str | None = ...,
    on_result: Callable[[FunctionResult], object] | None = ...,
    **remote: Unpack[RemoteOptions],
) -> Callable[[F], F]: ...
def sandboxed(
    function: Any = None,
    /,
    *,
    profile: str | Mapping[str, Any] = "default",
    preload: bool | Sequence[str] = False,
    sensitive: Sequence[str] = (),
    client: str | None = None,
    on_result: Callable[[FunctionResult], object] | None = None,
    **remote: Unpack[RemoteOptions],
) -> Any:
    """Makes each call of a top-level function run in a fresh sandbox, and never in this process.

    `profile` is a name from the config, or a table with a profile's keys. `preload` starts each
    call from a template that has imported the function's libraries, or the modules listed.
    `sensitive` names the parameters that the audit record leaves out. `on_result` sees each call
    that succeeds. `function.run(...)` returns a FunctionResult in place of the bare value.
    `address` and its credentials are as for `Client`.
    """
    decorator = _Decorator(profile, preload, sensitive, client, on_result, check_names(remote))
    return decorator if function is None else decorator(function)


@dataclass(frozen=True)
class _Decorator:
    profile: str | Mapping[str, Any]
    preload: bool | Sequence[str]
    sensitive: Sequence[str]
    client: str | None
    on_result: Callable[[FunctionResult], object] | None
    remote: RemoteOptions

    def __call__(self, function: F) -> F:
        remote = _Remote(function, self)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            return remote.run(*args, **kwargs).value

        async def waiting(*args: Any, **kwargs: Any) -> Any:
            return (await remote.run_async(*args, **kwargs)).value

        is_async = inspect.iscoroutinefunction(function)
        wrapper: Any = wraps(function)(waiting if is_async else blocking)
        wrapper.run = remote.run_async if is_async else remote.run
        return cast(F, wrapper)


class _Remote:
    def __init__(self, function: Callable[..., Any], options: _Decorator) -> None:
        inner = inspect.unwrap(function)
        if not isinstance(inner, FunctionType) or inner.__qualname__ != inner.__name__:
            raise TypeError("@sandboxed takes a function from the top level of a module")
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError("@sandboxed takes a function that returns its result, not a generator")
        if unknown := set(options.sensitive) - set(inspect.signature(function).parameters):
            raise TypeError(f"sensitive: {inner.__name__} has no parameter {min(unknown)!r}")
        if isinstance(options.preload, str):
            raise TypeError(f"preload takes True or a list, such as [{options.preload!r}]")
        self._function, self._inner, self._options = function, inner, options

    def run(self, *args: Any, **kwargs: Any) -> FunctionResult:
        try:
            with cancelled_on_exit(call := self._start(args, kwargs)):
                response = call.result()
            return self._finish(response)
        except SandboxdError as error:
            raise _for_the_model(error) from None

    async def run_async(self, *args: Any, **kwargs: Any) -> FunctionResult:
        try:
            call = await anyio.to_thread.run_sync(self._start, args, kwargs)
            with cancelled_on_exit(call):
                response = await anyio.to_thread.run_sync(call.result, abandon_on_cancel=True)
            return self._finish(response)
        except SandboxdError as error:
            raise _for_the_model(error) from None

    @cached_property
    def _prepared(self) -> tuple[Values, CallFunctionRequest]:
        """The request's fixed parts. Built on the first call, when type hints can resolve."""
        name = self._inner.__name__
        try:
            values = Values(self._function)
            bundle = SourceBundle(
                self._inner, lambda x: x is sandboxed or isinstance(x, _Decorator)
            )
        except (TypeError, NameError, SyntaxError, ImportError) as error:
            raise RequestError(f"{name} cannot be sandboxed: {error}") from None
        call = (bundle.sources(), bundle.module, name, values.positional, values.typed)
        with requests.as_request_error():
            return values, CallFunctionRequest(
                name=f"{Path(self._inner.__code__.co_filename).stem}.{name}",
                script=Path(runner.__file__).read_bytes() + f"main{call!a}\n".encode(),
                sensitive=self._options.sensitive,
                preload=self._modules_to_preload(values, bundle),
            )

    def _modules_to_preload(self, values: Values, bundle: SourceBundle) -> list[str]:
        if not (wanted := self._options.preload):
            return []
        modules = ["json", "pathlib"]  # what the runner itself will import
        modules += ["pydantic.type_adapter"] if values.typed else []
        modules += ["asyncio"] if inspect.iscoroutinefunction(self._function) else []
        return list(dict.fromkeys([*modules, *(bundle.libraries if wanted is True else wanted)]))

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values, common = self._prepared
        target, profile = Target.find(self._options.remote), self._options.profile
        layer = {"extends": profile} if isinstance(profile, str) else dict(profile)
        request = CallFunctionRequest(
            caller=requests.caller(self._options.client, is_remote=target is not None)
        )
        if target:
            uploads = Uploads(layer.pop("inputs", ()), target.secrets)
            request.arguments_json = values.encode(args, kwargs, uploads.add)
            request.files.extend(uploads.files)
        else:
            request.arguments_json = values.encode(args, kwargs, partial(_mount, request))
            request.interpreter = sys.executable
        with requests.as_request_error():
            request.profile = layer.pop("extends", "default")
            request.profile_json = requests.as_json(layer or None)
        request.MergeFrom(common)
        requests.check_size(request.ByteSize())
        connector, stub = _daemon(target, None if target else Dirs.find())
        connector.ensure()
        return stub.CallFunction.future(request)

    def _finish(self, response: Any) -> FunctionResult:
        report = report_from_wire(response.report)
        # Not on stdout, which a stdio server needs for the protocol.
        sys.stderr.write("".join(f"{printable(line)}\n" for line in response.log.splitlines()))
        if report.outcome is not Outcome.OK:
            said = response.result.decode(errors="replace") if report.exit_code == 1 else ""
            lines = [said[:_MAX_MESSAGE], *(f"sandboxd: {note}" for note in report.notes())]
            ended = f"the function's process ended with status {report.exit_code}"
            raise failure(report, "\n".join(filter(None, lines)) or ended)
        try:
            value = self._prepared[0].decode(response.result)
        except ValueError as error:
            raise ToolError(f"the result does not match its type hint: {error}", report) from None
        result = FunctionResult(value, {f.path: f.content for f in response.files}, report)
        if self._options.on_result:
            self._options.on_result(result)
        return result


def _mount(request: CallFunctionRequest, path: Path) -> Path:
    """The sandbox has the file at its real path."""
    if (real := os.path.realpath(os.path.expanduser(path))) not in request.input_files:
        request.input_files.append(real)
    return Path(real)


@cache
def _daemon(target: Target | None, dirs: Dirs | None) -> tuple[AnyConnector, FunctionServiceStub]:
    connector = connector_for(target) if target else Connector(dirs)
    return connector, FunctionServiceStub(connector.channel())


def _for_the_model(error: SandboxdError) -> SandboxdError:
    """Makes the error also a ToolError of each loaded MCP SDK, so that the model sees its text."""
    theirs = (getattr(sys.modules.get(name), "ToolError", None) for name in _SDK_ERRORS)
    bases: Any = dict.fromkeys([type(error), *filter(None, theirs)])
    both: SandboxdError = _with_bases(*bases)(str(error))
    vars(both).update(vars(error))
    return both


@cache
def _with_bases(ours: type, *theirs: type) -> type:
    return type(ours.__name__, (ours, *theirs), {"__module__": "sandboxd"}) if theirs else ours
