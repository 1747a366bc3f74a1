"""The options that several commands have in common."""

from typing import Annotated

import typer

ClientName = Annotated[
    str | None,
    typer.Option("--client", metavar="NAME", help="Act as this client of the config."),
]
Project = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="What {project} stands for. By default $CLAUDE_PROJECT_DIR, or the current directory.",
    ),
]
Explain = Annotated[
    bool, typer.Option("--explain", help="Also name the files that were refused. Slower.")
]
Timeout = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Stop it sooner than the profile would, such as 10s."),
]
