"""The `env` table of a profile or a tool."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from sandboxd.config.paths import PathVariables
from sandboxd.config.sections.fields import Text


def _check_name(name: str) -> str:
    if not name or "=" in name:
        raise ValueError("a variable's name must not be empty or contain '='")
    return name


def _integer_as_text(value: object) -> object:
    # Floats and booleans stay refused: 3.10 and true have more than one spelling.
    return str(value) if type(value) is int else value


Environment = dict[
    Annotated[Text, AfterValidator(_check_name)],
    Annotated[
        Text,
        BeforeValidator(_integer_as_text),
        WithJsonSchema({"type": ["string", "integer"], "x-kind": "string"}),
    ],
]


def fill(env: Environment, variables: PathVariables) -> tuple[tuple[str, str], ...]:
    return tuple((name, variables.fill_project(value)) for name, value in sorted(env.items()))
