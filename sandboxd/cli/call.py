"""`sandboxd call`."""

import json
import sys
from typing import Annotated, Any

import typer

from sandboxd.base.errors import RequestError
from sandboxd.cli._options import ClientName, Explain, Json, Project, Timeout, with_remote_options
from sandboxd.cli._output import print_json, printable_lines, size, warn
from sandboxd.cli._without_typer import print_notes, remote_daemon, seconds

app = typer.Typer()


@app.command()
@with_remote_options
def call(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="As `sandboxd tools` lists it.")],
    arguments: Annotated[
        str, typer.Argument(metavar="[JSON]", help="An object, or - to read one from the input.")
    ] = "{}",
    idempotency_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="A repeat with this key gets the first call's result."),
    ] = None,
    timeout: Timeout = None,
    client: ClientName = None,
    project: Project = None,
    explain: Explain = False,
    as_json: Json = False,
    **remote: str | None,
) -> None:
    """Call a tool and print its result. Exits with 1 if that is an error."""
    target = remote_daemon(remote)  # before gRPC is imported, and reads its variables
    from sandboxd.client.blocking import Client

    where: Any = target._asdict() if target else {"address": ""}
    values = _parse(sys.stdin.buffer.read() if arguments == "-" else arguments)
    try:
        with Client(name=client, project=project, **where) as daemon:
            result = daemon.call(
                tool,
                values,
                idempotency_key=idempotency_key,
                timeout=seconds("--timeout", timeout),
                explain=explain,
                on_progress=_show_progress if sys.stderr.isatty() else None,
            )
    except TimeoutError:
        raise RequestError(f"the call was stopped after --timeout {timeout}") from None
    if as_json:
        print_json(result.to_json())
    else:
        for text in map(_describe, result.content):
            shown = printable_lines(text) if sys.stdout.isatty() else text
            typer.echo(shown.encode(errors="replace"), nl=not shown.endswith("\n"))
        if not result.content and result.structured_content is not None:
            print_json(result.structured_content)
        print_notes(result.report, already_said=result.text)
    raise typer.Exit(int(result.is_error))


def _parse(text: str | bytes) -> dict[str, Any]:
    example = """such as '{"path": "notes.txt"}'"""
    try:
        values = json.loads(text)
    except RecursionError:
        raise RequestError("the arguments are nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"the arguments are not JSON ({error}); write them {example}") from None
    if not isinstance(values, dict):
        raise RequestError(f"the arguments must be a JSON object, {example}")
    return values


def _describe(block: dict[str, Any]) -> str:
    match block:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"data": str(data)} | {"resource": {"blob": str(data)}}:
            kind = block.get("resource", block).get("mimeType", "data")
            return f"[{kind}, {size(len(data) * 3 // 4)}; --json prints it]"
    return json.dumps(block)


def _show_progress(progress: dict[str, Any]) -> None:
    count = "/".join(str(progress[key]) for key in ("progress", "total") if key in progress)
    warn(f"{count} {progress.get('message', '')}".strip())
