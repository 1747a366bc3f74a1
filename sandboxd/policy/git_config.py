"""Reads a git config file, and tells the settings that can make git run something."""

import re
from typing import NamedTuple

# The syntax is that of git-config(1). Whatever git might read differently is an error here.
_TOKEN = re.compile(
    r"""[ \t\r\n]+ | [#;][^\n]*
    | \[ (?P<section>[A-Za-z0-9.-]+) (?: [ \t\r]+ " (?P<subsection>(?:[^"\\\n]|\\[^\n])*) " )? \]
    | (?P<key>[A-Za-z][A-Za-z0-9-]*) [ \t]*
      (?: = (?P<value>(?: [^"\\\n#;] | \\. | "(?:[^"\\\n]|\\.)*" )*)
            (?P<unclosed> "(?:[^"\\\n]|\\.)* )?  # matched, so that its lines are read only once
      | (?=\n) )""",
    re.VERBOSE | re.DOTALL,
)
_PIECE = re.compile(r'([ \t\r]+)|("(?:[^"\\]|\\.)*"|\\.|[^ \t\r"\\]+)', re.DOTALL)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}

# In these sections, only the listed keys are known to run nothing and to send nothing elsewhere.
_HARMLESS_KEYS = {
    "core": """abbrev autocrlf bare bigfilethreshold checkstat commentchar commentstring commitgraph
        compression eol excludesfile filemode fscache fsync fsyncmethod fsyncobjectfiles ignorecase
        logallrefupdates longpaths loosecompression multipackindex precomposeunicode preloadindex
        quotepath repositoryformatversion safecrlf sharedrepository sparsecheckout
        sparsecheckoutcone splitindex symlinks trustctime untrackedcache warnambiguousrefs
        whitespace""",
    "remote": """fetch followremotehead gh-resolved mirror partialclonefilter promisor prune
        prunetags push pushdefault pushurl skipdefaultupdate skipfetchall tagopt url""",
    "gpg": "format mintrustlevel",
    "http": "lowspeedlimit lowspeedtime postbuffer version",
    "lfs": "access concurrenttransfers fetchexclude fetchinclude locksverify "
    "repositoryformatversion",
    "protocol": "version",
    "filter": "required",
    **dict.fromkeys(("browser", "credential", "difftool", "guitool", "help", "hook", "hooks"), ""),
    **dict.fromkeys(("imap", "include", "includeif", "instaweb", "man", "mergetool", "pager"), ""),
    **dict.fromkeys(("safe", "sendemail", "ssh", "svn-remote", "tar", "trace2", "url", "web"), ""),
}
# In git's other sections, a value must be a plain word or number, except under these keys.
_GITS_SECTIONS = """add advice am apply attr author bitmappseudomerge blame branch bundle checkout
    clean clone color column commit commitgraph committer completion diff extensions fastimport
    feature fetch format fsck fsmonitor gc gitcvs gitweb grep gui i18n index init interactive log
    lsrefs mailinfo mailmap maintenance merge notes pack pretty promisor pull push rebase receive
    reftable remotes repack rerere reset revert sequencer showbranch sparse splitindex stash status
    submodule survey tag trailer transfer uploadarchive uploadpack user versionsort worktree"""
_TEXT_KEYS = re.compile(
    r"(user|author|committer)\.(name|email|signingkey)|color\..*|pretty\..*|.*\.(sort|date)"
    r"|branch\.(?!mergeoptions).*|submodule\.(active|branch)|init\.defaultbranch|diff\.x?funcname"
    r"|extensions\.partialclone|format\.(pretty|subjectprefix)|gc\..*expire.*|blame\.ignorerevsfile"
)
# Anywhere, a key whose name suggests a program or a file.
_RUNS = re.compile(
    r"command|cmd|program|helper|exec|external|hook|pager|editor|tool|driver|textconv|script"
    r"|filter|proxy|askpass|options|strategy|twohead|octopus|storage|path$|file$|dir$|template"
)
# These commands take no option that names a program. `--output` would overwrite a file.
_PLAIN_ALIAS = re.compile(
    r"(add|blame|branch|checkout|commit|diff|log|reset|restore|show|stash|status|switch|tag)"
    r"(?!.*--ou)( .*)?"
)


class Setting(NamedTuple):
    section: str  # in lower case, like `key`
    subsection: str
    key: str
    value: str

    @property
    def name(self) -> str:
        return ".".join(filter(None, self[:3]))

    @property
    def is_harmless(self) -> bool:
        section, _, key, value = self
        if not section:  # git would stop at it
            return False
        if key in ("url", "pushurl", "remote", "pushremote", "pushdefault"):
            # `ext::` and the like name a helper program.
            return section not in ("lfs", "svn-remote") and not re.match(r"[\w+.-]+::|-", value)
        if (section, key) == ("core", "fsmonitor"):
            return value in ("true", "false")
        if section in _HARMLESS_KEYS:
            return key in _HARMLESS_KEYS[section].split()
        if section == "alias":
            return bool(_PLAIN_ALIAS.fullmatch(re.sub(r"['\"\\]", "", value)))
        if _TEXT_KEYS.fullmatch(f"{section}.{key}"):
            return True
        if section in _GITS_SECTIONS.split() and not re.fullmatch(r"[\w-]*", value):
            return False
        return not (_RUNS.search(key) or value.startswith("!"))

    @property
    def names_a_program(self) -> bool:
        return not (self.is_harmless or self.key.endswith(("file", "template", "worktree")))


def parse(text: str, *, strict: bool = True) -> list[Setting]:
    """Raises ValueError. Unless `strict`, a line that cannot be read is skipped."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n") + "\n\n"  # a backslash may take one
    if strict and ("\0" in text or "\r" in text):
        raise ValueError("a control character")
    settings, position, section, subsection = [], 0, "", ""
    while position < len(text):
        token = _TOKEN.match(text, position)
        if not token or token["unclosed"]:
            if strict:
                raise ValueError("bad syntax")
            position = text.index("\n", token.end() if token else position) + 1
            continue
        position = token.end()
        if token["section"]:
            section, _, old_style = token["section"].lower().partition(".")
            quoted = re.sub(r"\\(.)", r"\1", token["subsection"] or "")
            subsection = ".".join(filter(None, [old_style, quoted]))
        elif token["key"]:
            value = "true" if token["value"] is None else _unquote(token["value"])
            settings.append(Setting(section, subsection, token["key"].lower(), value))
    return settings


def _unquote(value: str) -> str:
    """Spaces at either end count only between quotes."""
    parts: list[str] = []
    gap = ""
    for spaces, word in _PIECE.findall(value):
        if word:
            plain = re.sub(r'\\(.)|"', lambda e: _ESCAPES.get(e[1], e[1] or ""), word, flags=re.S)
            parts += filter(None, [gap, plain])
        gap = spaces if parts else ""
    return "".join(parts)
