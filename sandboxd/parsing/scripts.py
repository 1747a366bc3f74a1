"""Finds the parts of a command that a shell or an interpreter would run as code."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

STDIN = -1  # in place of a word's index
MAX_INTERPRETERS = 100  # the rest of the command is read again for each


class Script(NamedTuple):
    word: int  # its index in the command, or STDIN
    text: str
    program: str
    safe: str  # how to pass a value as data, with {name} for the placeholder


class _Syntax(NamedTuple):
    safe: str
    code: str = ""  # options whose value is code
    valued: str = ""  # other options that take a value
    file: str = ""  # options that name the script, so that no operand does
    # What the first operand is. "rest": a hostname, and the other operands are joined as code.
    operand: Literal["file", "code", "data", "database", "rest"] = "file"
    final: str = ""  # options after which the other words are the script's arguments


_SH = """["sh", "-c", 'echo "$1"', "sh", "{name}"]"""
_PYTHON = """["python3", "-c", "import sys; print(sys.argv[1])", "{name}"]"""
_NODE = """["node", "-e", "console.log(process.argv[1])", "--", "{name}"]"""
_PERL = """["perl", "-e", "print $ARGV[0]", "--", "{name}"]"""
_OWN_WORD = '"{name}" as a word of its own after the script, which reads it from its arguments'
_SQL = f"a script that binds it as a query parameter, started like {_PYTHON}"

_SHELL = _Syntax(_SH, valued="-o -O --rcfile --init-file")
_SYNTAX = {
    r"(r?ba|da|a|z|m?k|pdk|ok|lk|ya|po|hu|t?c)?sh": _SHELL,
    r"fish|nu|elvish|xonsh": _Syntax(_OWN_WORD, "-c -C --command --commands --init-command"),
    r"pwsh|powershell": _Syntax(_OWN_WORD, "-c -Command -command", file="-f -File -file"),
    r"i?python|pypy": _Syntax(_PYTHON, "-c", "-W -X --check-hash-based-pycs", "-m", final="-c -m"),
    r"node|nodejs|bun|tsx|ts-node": _Syntax(
        _NODE,
        "-e -p -pe --eval --print",
        "-r -C --require --import --loader --input-type --conditions --env-file",
    ),
    r"deno": _Syntax(_OWN_WORD, "eval --eval", "--ext"),
    r"perl|raku": _Syntax(_PERL, "-e -E", "-I -M -m"),
    r"j?ruby": _Syntax('["ruby", "-e", "puts ARGV[0]", "--", "{name}"]', "-e", "-I -r -C -E"),
    r"php": _Syntax('["php", "-r", "echo $argv[1];", "--", "{name}"]', "-r -B -R -E", "-d", "-f"),
    r"lua|luajit|Rscript|R|groovy|scala|elixir|osascript|tclsh": _Syntax(_OWN_WORD, "-e", "-l"),
    r"julia|octave|racket": _Syntax(_OWN_WORD, "-e -E --eval --print"),
    r"guile|expect": _Syntax(_OWN_WORD, "-c"),
    r"[gmn]?awk": _Syntax(
        """["awk", "BEGIN {{ print ARGV[1] }}", "{name}"]""",
        "-e --source",
        "-v -F -i -l -W --assign --field-separator",
        "-f -E --file --exec",
        "code",
    ),
    r"g?sed": _Syntax(
        """["perl", "-spe", 's/old/$new/', "--", "-new={name}"]""",
        "-e --expression",
        "-l",
        "-f --file",
        "code",
    ),
    r"jq|gojq|jaq": _Syntax(
        '["jq", "--arg", "key", "{name}", ".[$key]"]', "", "-L --indent", "-f --from-file", "code"
    ),
    r"sqlite|duckdb": _Syntax(_SQL, "-cmd -c", "-separator -init -nullvalue", operand="database"),
    r"psql": _Syntax(_SQL, "-c --command", "-d -h -p -U -v", "-f --file", "data"),
    r"mysql|mariadb": _Syntax(_SQL, "-e --execute", "-D -h -P -u", operand="data"),
    r"su|runuser|script|flock": _Syntax(_SH, "-c --command", operand="data"),
    r"env": _Syntax('"{name}" as a word of its own, without -S', "-S --split-string", "-u -C"),
    r"ssh": _Syntax(
        """["ssh", "HOST", 'read -r value; echo "$value"'] with stdin = "{name}\"""",
        valued="-b -c -D -E -e -F -i -J -L -l -m -O -o -p -R -S -W",
        operand="rest",
    ),
}
_TWO_VALUES = ("--arg", "--argjson", "--slurpfile", "--rawfile")  # jq's
_STDIN_NAMES = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
# These start another program that their words name.
_WRAPPERS = re.compile(
    r"env|timeout|nice|ionice|nohup|setsid|stdbuf|time|chrt|taskset|prlimit|flock|busybox|toybox"
    r"|xargs|find|sudo|doas|su|runuser|script|setpriv|unshare|chroot|strace|xvfb-run|unbuffer"
    r"|uvx?|pipx|poetry|pdm|pipenv|conda|(micro)?mamba|pixi|npx|npm|pnpm|yarn|bundle|mise|direnv"
)


def scripts(command: Sequence[str], stdin: str) -> Iterator[Script]:
    """The words, or ends of words, that are code; and `stdin`, if the script is read from there."""
    files = (posixpath.basename(word).removesuffix(".exe") for word in command)
    names = [file.rstrip("-.0123456789") for file in files]
    syntaxes = [next((s for p, s in _SYNTAX.items() if re.fullmatch(p, n)), None) for n in names]
    if len(syntaxes) - syntaxes.count(None) > MAX_INTERPRETERS:
        raise ValueError(
            f"its command names more than {MAX_INTERPRETERS} shells and interpreters; "
            "put them in a script file"
        )
    started = True  # whether a program named here would be started, and not just be an argument
    for start, (name, syntax) in enumerate(zip(names, syntaxes, strict=True)):
        is_wrapper = bool(_WRAPPERS.fullmatch(name))
        if syntax:
            reads_stdin = started and not is_wrapper and "xargs" not in names[:start]
            # Behind an unknown program, only an option such as -c shows that this is one too.
            if not started and syntax.operand != "file":
                continue
            for word, text in _code(syntax, command, start + 1):
                if word != STDIN:
                    yield Script(word, text, name, syntax.safe)
                    if "xargs" in names[:start] and _is_replaced(text, command[:start]):
                        yield Script(STDIN, text + stdin, name, syntax.safe)
                elif reads_stdin:
                    yield Script(STDIN, stdin, name, syntax.safe)
        started &= is_wrapper or (start > 0 and not syntax)


def _code(syntax: _Syntax, command: Sequence[str], start: int) -> Iterator[tuple[int, str]]:
    code, file = syntax.code.split(), syntax.file.split()
    valued = [*code, *file, *syntax.valued.split()]
    words = iter(list(enumerate(command))[start:])
    operands: list[tuple[int, str]] = []
    letters, has_script = "", False
    for index, word in words:
        if word == "--" or (word == "-" and syntax is _SHELL):
            operands += words
        elif word in _TWO_VALUES:
            next(words, None), next(words, None)
        elif word in valued or re.match(r"[-+].", word):
            option, value = _split_option(word, valued)
            letters += "" if word.startswith("--") else word.removesuffix(value)
            if option and not value:
                index, value = next(words, (index, ""))
                if option in code and value in code:  # node -p -e CODE
                    index, value = next(words, (index, ""))
            if option in code or (option in file and value in _STDIN_NAMES):
                yield (index, value) if option in code else (STDIN, "")
            has_script |= option in code or option in file
            if option in syntax.final.split():
                return
        else:
            operands.append((index, word))
            # An option that is not known here may have this word as its value.
            maybe_value = re.fullmatch(r"--[\w-]+", command[index - 1]) and syntax is not _SHELL
            if (syntax.operand == "file" and not maybe_value) or (
                syntax.operand == "rest" and operands[1:]
            ):
                operands += words
    if syntax.operand in ("database", "rest"):
        joined = " ".join(text for _, text in operands[1:])
        yield (operands[-1][0], joined) if joined else (STDIN, "")
    elif has_script:
        return
    elif syntax.operand == "code" or (syntax is _SHELL and "c" in letters):
        yield from operands[:1]
    elif (
        syntax.operand == "data"
        or not operands
        or operands[0][1] in _STDIN_NAMES
        or (syntax is _SHELL and "s" in letters)
    ):
        yield STDIN, ""


def _split_option(word: str, valued: Sequence[str]) -> tuple[str, str]:
    """The option in `word` that takes a value, if there is one, and the value if it is attached."""
    if word in valued or word.startswith("--"):
        option, _, value = word.partition("=")
        return (option, value) if option in valued else ("", "")
    for end, letter in enumerate(word.partition("{")[0][1:], 2):
        if f"-{letter}" in valued:
            return f"-{letter}", word[end:]
    return "", ""


def _is_replaced(script: str, xargs: Sequence[str]) -> bool:
    """Whether `xargs -I` puts lines of its input into the script."""
    for word, following in zip(xargs, [*xargs[1:], ""], strict=True):
        if option := re.fullmatch(r"(?:-[0rtx]*(?:(I)|i)|--replace=?)(.*)", word):
            return (option[2] or (following if option[1] else "{{}}")) in script
    return False
