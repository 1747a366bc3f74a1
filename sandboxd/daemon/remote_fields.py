"""The fields that a request over TCP may hold. Any other is refused, also a new one."""

from google.protobuf.message import Message

from sandboxd.base.errors import DeniedError

ALLOWED = {
    f"sandboxd.v1.{message}": frozenset(fields.split())
    for message, fields in {
        "Caller": "client connection_id only_server host_process capabilities_json on_demand "
        "shell host_name history",
        "ShellOptions": "profile keep",
        "History": "exposures kept",
        "ListToolsRequest": "caller",
        "CallToolRequest": "caller name arguments_json meta_json tag",
        "ForwardRequest": "caller method params_json tag",
        "RunRequest": "command stdin close_stdin signal close_output resize",
        "Command": "caller argv profile env files timeout_seconds return_files no_input terminal "
        "merge_stderr",
        "File": "path content",
        "Terminal": "rows columns",
        "ConnectRequest": "caller answer",
        "Answer": "question_id result_json error_json",
        "CallFunctionRequest": "caller name script arguments_json sensitive profile preload files",
    }.items()
}
_IN_A_PROFILE = "use a profile that has it, from `profiles` in the daemon's [clients] table"
_AS_INPUTS = "send files as inputs (--input, or `files` in Python)"
_INSTEAD = {
    **dict.fromkeys(("network", "env", "profile_json"), _IN_A_PROFILE),
    **dict.fromkeys(("project", "read", "input_files"), _AS_INPUTS),
    "write": "write to /scratch/out, which comes back (--output, or `return_files` in Python)",
    "token": "send the token in the `authorization` header",
}


def check(message: Message) -> None:
    allowed = ALLOWED.get(message.DESCRIPTOR.full_name, frozenset())
    for field, value in message.ListFields():
        if field.name not in allowed:
            raise DeniedError(
                f"`{field.name}` is only for callers on the daemon's machine; "
                + _INSTEAD.get(field.name, "leave it out")
            )
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for part in value if field.is_repeated else [value]:
                check(part)
