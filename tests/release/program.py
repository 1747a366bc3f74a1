"""A program written from the docs of the first release. It prints what it saw, as JSON."""

import asyncio
import json

import sandboxd


@sandboxd.sandboxed
def double(number: int) -> int:
    return 2 * number


def shape(value):
    """With types in place of the values, which differ from run to run."""
    if isinstance(value, dict):
        # A peak is absent if the command ended before it was sampled.
        return {key: shape(item) for key, item in value.items() if not key.startswith("peak_")}
    if isinstance(value, list):
        return shape(value[0]) if value else []
    return "number" if type(value) in (int, float) else type(value).__name__


def error_of(action):
    try:
        action()
    except sandboxd.SandboxdError as error:
        return type(error).__name__


async def asynchronously():
    async with sandboxd.AsyncClient(start=False) as client:
        return (await client.run(["echo", "async"])).stdout.decode()


def main():
    with sandboxd.Client(start=False) as client:
        sort = client.run(["sort"], stdin="b\na\n", timeout=60).check()
        copy = ["sh", "-c", "cp in out/$NAME"]
        copied = client.run(copy, files={"in": b"x"}, env={"NAME": "it"}, return_files=True)
        called = client.call("run_shell", {"command": "echo 42"})
        failed = client.run(["unshare", "--user", "true"])
        held = client.run(["touch", "new"], profile="project-review")
        seen = {
            "stdout": sort.stdout.decode(),
            "files": {name: content.decode() for name, content in copied.files.items()},
            "tools": {tool["name"]: shape(tool["inputSchema"]) for tool in client.tools()},
            "call": [called.text, called.is_error, called.content, called.report.outcome],
            "report": shape(called.report.to_json()),
            "failure": [failed.exit_code, failed.report.outcome, error_of(failed.check)],
            "denials": [[one.kind, one.target, one.count] for one in failed.report.denials],
            "changes": shape(held.report.to_json()["changes"]),
            "timeout": client.run(["sleep", "600"], timeout=0.1).report.outcome,
            "no tool": error_of(lambda: client.call("absent", {})),
            "no profile": error_of(lambda: client.run(["true"], profile="absent")),
        }
    print(json.dumps(seen | {"async": asyncio.run(asynchronously()), "function": double(21)}))


if __name__ == "__main__":
    main()
