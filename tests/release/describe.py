"""Prints as JSON the command line and the Python API of whichever sandboxd it imports."""

import dataclasses
import enum
import inspect
import json

import sandboxd
from sandboxd.cli._group import command


def describe_command(one):
    options, arguments = {}, {}
    for parameter in one.params:
        kind = parameter.type_descriptor.annotation
        facts = {
            "required": parameter.required,
            "repeats": parameter.multiple or parameter.nargs == -1,
            "is_flag": getattr(parameter, "is_flag", False),
            "default": str(parameter.default),
            "choices": {one.value: True for one in kind} if isinstance(kind, enum.EnumType) else {},
        }
        if parameter.param_type_name == "argument":
            arguments[len(arguments)] = facts
        else:
            options |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], facts)
    commands = {name: describe_command(sub) for name, sub in getattr(one, "commands", {}).items()}
    return {"options": options, "arguments": arguments, "commands": commands}


def describe_function(function):
    return {
        "is_async": inspect.iscoroutinefunction(function),
        "parameters": {
            one.name: {
                "kind": one.kind.name,
                "position": None if one.kind >= one.KEYWORD_ONLY else position,
                "required": one.default is one.empty and "VAR" not in one.kind.name,
                "default": repr(one.default),
            }
            for position, one in enumerate(inspect.signature(function).parameters.values())
        },
    }


def describe_export(value):
    if inspect.isfunction(value):
        return describe_function(value)
    if not inspect.isclass(value):
        return {}
    if issubclass(value, enum.Enum):
        return {member.name: member.value for member in value}
    names = [name for name in dir(value) if not name.startswith("_") or name in SPECIAL]
    members = {
        name: describe_function(member) if inspect.isfunction(member) else {}
        for name in names
        for member in [getattr(value, name)]
    }
    if dataclasses.is_dataclass(value):
        members |= {field.name: {} for field in dataclasses.fields(value)}
        del members["__init__"]  # only sandboxd makes these
    bases = [base.__name__ for base in value.__mro__]
    public = [name for name in bases if name in sandboxd.__all__ or name.endswith("Error")]
    return {"members": members, "bases": dict.fromkeys(public)}


SPECIAL = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")
exports = {name: describe_export(getattr(sandboxd, name)) for name in sandboxd.__all__}
print(json.dumps({"cli": describe_command(command()), "python": exports}))
