"""The docs point at things that exist."""

import re

import pytest

from tests.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for text, path, anchor in re.findall(r"\[([^]]*)]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
        assert not text.startswith("test_") or f"def {text}(" in target.read_text(), text


def test_every_promise_names_a_test():
    page = (ROOT / "docs/promises.md").read_text()
    promises = re.findall(r"^(\d+)\. .*\n(.*)", page, re.MULTILINE)
    assert promises
    assert [int(number) for number, _ in promises] == list(range(1, len(promises) + 1))
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    defined = set(re.findall(r"def (test_\w+)\(", source))
    for number, tests in promises:
        named = set(re.findall(r"`(test_\w+)`", tests))
        assert named, number
        assert not named - defined, number


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
