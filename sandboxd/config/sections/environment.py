"""The `env` table of a profile or a tool."""

from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from sandboxd.config.paths import PathVariables
from sandboxd.config.sections.fields import Text, matching


def _integer_as_text(value: object) -> object:
    # Floats and booleans stay refused: 3.10 and true have more than one spelling.
    return str(value) if type(value) is int else value


Environment = dict[
    Annotated[Text, matching("[^=]+", "a variable's name must not be empty or contain '='")],
    Annotated[
        Text,
        BeforeValidator(_integer_as_text),
        WithJsonSchema({"type": ["string", "integer"], "x-kind": "string"}),
    ],
]


def fill(env: Environment, variables: PathVariables) -> tuple[tuple[str, str], ...]:
    return tuple((name, variables.fill_project(value)) for name, value in sorted(env.items()))
