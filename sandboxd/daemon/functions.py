"""FunctionService: a function takes the same path as an ad-hoc command."""

import shutil
import sys
from typing import Any

from sandboxd.call.request import RUN, Call
from sandboxd.daemon.admission import admit
from sandboxd.daemon.call import perform
from sandboxd.daemon.daemon import Daemon
from sandboxd.daemon.requests import Exchange
from sandboxd.rpc.convert import report_to_wire, wire_text
from sandboxd.rpc.v1.function_pb2 import CallFunctionRequest, CallFunctionResponse
from sandboxd.rpc.v1.sandboxd_pb2 import File
from sandboxd.tools.function import FunctionTool

_MAX_LOG_BYTES = 64 << 10


class FunctionService:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon

    async def CallFunction(self, request: CallFunctionRequest, exchange: Exchange) -> Any:
        snapshot, caller = await admit(self.daemon, exchange, request.caller, RUN)
        if caller.is_remote:  # the daemon's own has pydantic, which a function may need
            request.interpreter = shutil.which("python3", path=caller.search_path) or sys.executable
        tool = FunctionTool(request, snapshot, self.daemon.sandboxes)
        call = Call(snapshot, caller, RUN, tool.name, tool.describe(), exchange.cancellation)
        _result, report = await perform(self.daemon, call, tool)
        output = tool.output
        return CallFunctionResponse(
            result=output.stdout.whole or b"",
            log=output.stderr.text(min(output.limit, _MAX_LOG_BYTES)),
            files=[File(path=wire_text(path), content=content) for path, content in tool.files],
            report=report_to_wire(report),
        )
