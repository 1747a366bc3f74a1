"""Whose record this is. Neither name comes from a variable, which a user could set."""

import os
import pwd


def machine() -> str:
    return os.uname().nodename


def user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
