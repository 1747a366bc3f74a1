"""Finds credentials in a text by their names and shapes, in linear time.

The text may be a script that a person is about to approve. So a span that is reported never holds
a command substitution, and holds spaces or shell operators only if it is certainly quoted.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

Span = tuple[int, int]

TOKEN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9_-])(?:"
    r"(?:gh[pousr]_|github_pat_|gl(?:pat|rt|dt)-|xox[a-z]-|xapp-|[sr]k_(?:live|test)_|whsec_"
    r"|pypi-Ag|AIza|GOCSPX-|ya29\.|hvs\.|do[opr]_v1_|dckr_pat_|shp(?:at|ss)_|lin_api_|tvly-"
    r"|AGE-SECRET-KEY-)[A-Za-z0-9_-]{12,}+"
    r"|sk-(?=[a-z_-]*+[A-Z0-9]|[a-z]{20}|ant-|proj-)[A-Za-z0-9_-]{12,}+"
    r"|(?:AKIA|ASIA)[A-Z0-9]{12,}+|(?:hf|npm|ntn|gsk|r8|sbp)_[A-Za-z0-9]{30,}+"
    r"|(?:eyJ|SG\.)[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]{8,}+(?:\.[A-Za-z0-9_-]++)?"
    r")"
)

# Programs that take a password after a short option.
CLIENTS = ("curl", "mysql", "mysqldump", "mysqladmin", "mariadb", "sshpass")

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ENDING = re.compile(
    r"(?:pass(?:word|wd|phrase|code)|secret|credential|cookie|authori[sz]ation"
    r"|(?:api|access|secret|private|signing|encryption|master|auth|account|subscription|license)key"
    r")s?$|(?:token|pwd|sshpass|sessionid|sessid)$"
)
_LAST_WORDS = {"pass", "pw", "pat", "auth", "jwt", "bearer", "otp", "totp", "creds"}
_QUALIFIERS = {
    *("value", "confirm", "confirmation", "again", "repeat", "new", "old", "hash", "base", "b"),
    *("string", "str", "text", "plain", "raw", "data", "json", "pem", "header", "v"),
    *("prod", "production", "staging", "dev", "test", "live"),
}
_ORDINARY = re.compile(
    r"(?:page|next|continuation|pagination|progress|cancel|sync|max|min|eos|bos|pad|unk|stop|per)"
    r"token$|(?:sort|primary|foreign|partition|cache|public|idempotency|object|project|issue)key$"
    r"|^(?:no|use|ask|has|is|with|show|include|require|skip)(?:pass|token|secret|cred|cookie|auth)"
)
_QUERY_NAMES = {"key", "sig", "signature", "x-amz-signature", "x-goog-signature"}
_SETTING = re.compile(
    r"(?i:true|false|yes|no|on|off|none|null|str|string)|\d{0,3}|\$[A-Z\d_]+|\$[a-z_]+"
)

# Most texts have none of these, and cost one search.
_HINT = re.compile(r"pass|pw|secret|token|key|auth|cookie|cred|sess|sig|bearer|jwt|otp|pat\b")
_QUOTE = r"""(?:\\{0,7}+["'])"""
_NAMED = re.compile(
    rf"(?<![\w.-])(?P<name>(?P<dash>-)?[\w.-]++)(?:"
    rf"""{_QUOTE}\s*+,\s*+{_QUOTE}[vV]alue{_QUOTE}\s*+:\s*+"""  # {"name": "...", "value": ...}
    rf"|{_QUOTE}\s*+:\s*+(?={_QUOTE})|>(?=[^\s<>]++</)"  # JSON across lines, and XML
    rf"|=[(\[]{_QUOTE}[\w.@-]*+{_QUOTE}, ?(?={_QUOTE})"  # auth=("me", "...")
    rf"|{_QUOTE}?\]?(?:=(?![=>])|[ \t]*+(?::=|=>|=(?!=)|:(?![:/]))[ \t]*+)"
    rf"|(?P<pair>{_QUOTE},[ \t]*+(?={_QUOTE}))"
    rf"|(?(dash)[ \t]++(?:\\\n[ \t]*+)?(?!-)|(?!)))"
)
# Groups repeat as `(?>(...)*)`, because Python before 3.11.5 matches `(...)*+` wrongly.
_BARE = re.compile(r"""(?>(?:[^\s"'`;|&<>()$\\]++|\$(?![({])|\\(?![\\"'\s]))*)""")
_QUOTED = re.compile(r"""(")((?>(?:[^"\\\n]++|\\.)*))"|(')([^'\n]*+)'|(\\++")([^"\\\n]*+)\\++\"""")
_OPENING = re.compile(rf"{_QUOTE}?")
_SCHEME = re.compile(r"(?:bearer|basic|token|bot|api-?key|negotiate|ntlm)[ \t]++", re.I)
_ANY_SCHEME = re.compile(r"[A-Za-z][\w-]{0,30} (?=\w)(?![A-Za-z]++=[\w\"])")
_VALUE_THEN_NAME = re.compile(
    r'"value"\s*+:\s*+(?="[^"\n]*+"\s*+,\s*+"(?:name|key)"\s*+:\s*+"([\w-]++)")'
)
_COOKIE = re.compile(r"(?:; ?)?[\w.-]++=")
_BEARER = re.compile(r"\bBearer[ \t]++([\w.~+/=-]{16,}+)")
_USERINFO = re.compile(r"""://[^\s/:@"'`\\]*+:(?!\d*+[#?])([^\s/"`\\]*)@""")
_URL_TOKEN = re.compile(r"https?://([\w-]{20,}+)(?::x-oauth-basic|:)?@")
_CLIENT = re.compile(
    r"\b(?:(?P<curl>curl)|(?P<mysql>mysql\w{0,9}|mariadb)|sshpass|(?:docker|podman) login)\b"
)
_REST_OF_COMMAND = re.compile(r"""(?>(?:[^\n;|&"'\\]++|"[^"\n]*+"|'[^'\n]*+'|\\\n|["'\\])*)""")
_CURL_USER = re.compile(
    rf"""\s(?:-[a-zA-Z]{{0,8}}?[uU][ \t]*+|--(?:proxy-)?user[ \t=]++)"""
    rf"""(?P<quote>{_QUOTE}?)[^\s:"']*+:|\s-b[ \t]++(?P<cookie>{_QUOTE}?)(?=[\w.-]++=)"""
)
_GAP = r"(?>(?:\s++|\\++[nr])+)"
_PEM = re.compile(
    rf"-----BEGIN [A-Z ]{{0,20}}PRIVATE KEY(?: BLOCK)?-----{_GAP}?"
    rf"(?:(?:Proc-Type|DEK-Info|Version|Comment): [\w ,.-]*+{_GAP}){{0,4}}"
    rf"([A-Za-z0-9][A-Za-z0-9+/=]{{15,}}+(?>(?:{_GAP}[A-Za-z0-9+/=]{{40,}}+)*)"
    rf"(?:{_GAP}[A-Za-z0-9+/=]++(?={_GAP}?(?:=[\w+/]{{4}}{_GAP})?-----END))?)"
)
_SUBSTITUTION = re.compile(r"[$<>]\(|\$\{|`[^`]*+`")
_OPERATOR = re.compile(r"[;|&<>()]|\s[-/~.]")
_ATTRIBUTE = re.compile(r"[a-z_]++\.[a-z_.]++")
_SPACE = re.compile(r"\s")
_QUOTING = re.compile(r"""(?m)^[ \t]*+#[^\n]*+|\\\\|\\?["']|\\?\n""")


def names_a_credential(name: str) -> bool:
    """True of `password`, `apiKey` and `X-Auth-Token`; false of `max_tokens` and `token_file`."""
    return _names_a_credential(name[-80:])


@lru_cache(4096)
def _names_a_credential(name: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)]
    while words and words[-1] in _QUALIFIERS:
        words.pop()
    joined = "".join(words)
    if not words or _ORDINARY.search(joined) or name in ("PWD", "OLDPWD"):
        return False
    return bool(_ENDING.search(joined)) or words[-1] in _LAST_WORDS or name.endswith("_KEY")


def looks_like_code(value: str) -> bool:
    return bool(_SUBSTITUTION.search(value) or (_SPACE.search(value) and _OPERATOR.search(value)))


def find(text: str) -> list[Span]:
    """The spans of the credentials, sorted and without overlaps."""
    if len(text) < 6:
        return []
    spans = [match.span() for match in TOKEN_SHAPES.finditer(text)]
    if "://" in text and "@" in text:
        spans += _url_passwords(text)
        spans += (match.span(1) for match in _URL_TOKEN.finditer(text))
    if _CLIENT.search(text):
        spans += _short_options(text)
    if _HINT.search(text.lower()):
        spans += _named_values(text)
        values = _Values(text)
        pairs = _VALUE_THEN_NAME.finditer(text)
        spans += (values.at(pair.end()) for pair in pairs if names_a_credential(pair[1]))
        spans += (match.span(1) for shape in (_PEM, _BEARER) for match in shape.finditer(text))
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def _url_passwords(text: str) -> Iterator[Span]:
    values = _Values(text)
    for match in _USERINFO.finditer(text):
        start, end = match.span(1)
        bare = values.bare(start, end)
        whole = "'" not in match[1] and not looks_like_code(match[1]) and values.in_quotes(start)
        yield (start, end) if whole else bare


def _short_options(text: str) -> Iterator[Span]:
    """Finds passwords after `-u` and `-p`, for the programs that take them there."""
    values, position = _Values(text), 0
    while client := _CLIENT.search(text, position):
        position = _end(_REST_OF_COMMAND, text, client.end())
        flag = (
            _CURL_USER if client["curl"] else re.compile(r"\s-p" if client["mysql"] else r"\s-p *+")
        )
        start = client.end()
        while option := flag.search(text, start, position):
            start = option.end()
            if not client["curl"]:
                spans = [values.at(start)]
            elif option["cookie"] is not None:
                spans = values.cookies(start)
            elif option["quote"]:
                spans = [(start, values.at(option.start("quote"))[1])]
            else:
                spans = [values.at(start)]
            yield from spans
            start = max(start, spans[-1][1])


def _named_values(text: str) -> Iterator[Span]:
    values, position = _Values(text), 0
    after_authorization = False
    while match := _NAMED.search(text, position):
        name, position = match["name"], match.end()
        if match["pair"] and "-" not in name and name not in ("Authorization", "Cookie"):
            continue
        in_query = text[match.start() - 1 : match.start()] in ("?", "&")
        by_place = (in_query and name.lower() in _QUERY_NAMES) or (
            after_authorization and name in ("response", "Signature", "oauth_signature")
        )
        if not (by_place or names_a_credential(name)):
            continue
        is_header = name.lower().endswith("authorization") and ":" in match[0]
        after_authorization |= is_header
        inside = _end(_OPENING, text, position)
        if "cookie" in name.lower() and _COOKIE.match(text, inside):
            spans = values.cookies(inside)
        elif scheme := _SCHEME.match(text, inside) or (
            is_header and inside == position and _ANY_SCHEME.match(text, inside)
        ):
            spans = [values.bare(scheme.end())]
        else:
            spans = [values.at(position)]
        position = spans[-1][1]
        is_call = text[position : position + 1] == "(" or text[position - 1] == "["
        if not is_call and not (
            " =" in match[0] and _ATTRIBUTE.fullmatch(text, match.end(), position)
        ):
            yield from (span for span in spans if not _SETTING.fullmatch(text, *span))


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


class _Values:
    """Finds where values end. Call it from left to right, since it scans the quotes only once."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._read = 0
        self._open: list[str] | None = []  # None once the quotes do not nest plainly

    def at(self, start: int) -> Span:
        if quoted := _QUOTED.match(self._text, start):
            group = quoted.lastindex or 2
            if looks_like_code(quoted[group]):
                return start, start
            still_open = self._open_at(start)
            if still_open is not None and quoted[group - 1] not in still_open:
                return quoted.span(group)
        return self.bare(_end(_OPENING, self._text, start))

    def bare(self, start: int, limit: int | None = None) -> Span:
        match = _BARE.match(self._text, start, len(self._text) if limit is None else limit)
        return start, start + len(match[0].rstrip(",}]") if match else "")

    def cookies(self, start: int) -> list[Span]:
        spans = [(start, start)]
        while name := _COOKIE.match(self._text, spans[-1][1]):
            spans.append(self.bare(name.end()))
        return spans

    def in_quotes(self, position: int) -> bool:
        """Whether the position is inside quotes, or the whole text is one URL."""
        return bool(self._open_at(position)) or bool(
            position < 256 and re.fullmatch(r"[\w+:]+://[^\s:;|&]*:", self._text[:position])
        )

    def _open_at(self, position: int) -> list[str] | None:
        for match in _QUOTING.finditer(self._text, self._read, position):
            if (stack := self._open) is None:
                break
            mark = match[0]
            if mark in ("\\\\", "\\\n") or (mark == "\n" and not stack):
                continue
            if "#" in mark:  # a comment, whose apostrophes open nothing
                self._open = None if stack or match.end() == position else stack
            elif stack[-1:] == [mark]:
                stack.pop()
            elif mark in (*stack, "\n", "\\'") or (mark == '\\"' and stack[-1:] != ['"']):
                self._open = None
            else:
                stack.append(mark)
        self._read = max(self._read, position)
        return self._open
