"""`sandboxd tokens`."""

from typing import Annotated, Any

import typer

from sandboxd.cli._options import Json, list_by_default
from sandboxd.cli._output import print_json, print_table, warn
from sandboxd.cli._times import local, timestamp
from sandboxd.cli._trust import trust_service, word
from sandboxd.cli._without_typer import seconds
from sandboxd.rpc.v1.trust_pb2 import (
    CreateTokenRequest,
    ListTokensRequest,
    RevokeTokenRequest,
    Token,
)

app = typer.Typer(help="List, create and revoke the bearer tokens for `mcp --http` and for TCP.")


def list_(as_json: Json = False) -> None:
    """List the tokens. Their values are not stored."""
    with trust_service() as service:
        found = service.ListTokens(ListTokensRequest()).tokens
    if as_json:
        print_json([_data(one) for one in found])
    elif found:
        rows = [
            (one.id, one.client, local(one.created), local(one.expires) if one.expires else "never")
            for one in found
        ]
        print_table(("ID", "CLIENT", "CREATED", "EXPIRES"), rows)
    else:
        print("There are no tokens. `sandboxd tokens create` makes one.")


list_by_default(app, list_)


@app.command()
def create(
    client: Annotated[str, typer.Argument(help="A client in the config.")] = "default",
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long it lasts, such as 30d.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a token and print it, this once."""
    lifetime = seconds("--expires", expires)
    with trust_service() as service:
        made = service.CreateToken(
            CreateTokenRequest(client=word(client), lifetime_seconds=lifetime)
        )
    if as_json:
        print_json(_data(made.token) | {"token": made.secret})
    else:
        print(made.secret)
        warn(f"token {made.token.id} is for {made.token.client}, and cannot be shown again")


@app.command()
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="As `sandboxd tokens` lists it.")],
) -> None:
    """Revoke a token. Its next request is refused."""
    with trust_service() as service:
        service.RevokeToken(RevokeTokenRequest(id=word(token_id)))
    print("Revoked.")


def _data(token: Token) -> dict[str, Any]:
    return {
        "id": token.id,
        "client": token.client,
        "created": timestamp(token.created),
        "expires": timestamp(token.expires) if token.expires else None,
    }
