"""Makes text from a tool or a caller safe to show."""


def printable(text: str) -> str:
    """One line, with control and invisible characters spelt out as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
