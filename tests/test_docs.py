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
    promises = re.findall(r"^\d+\. .*\n(.*)", (ROOT / "docs/security.md").read_text(), re.MULTILINE)
    assert promises
    assert all("[test_" in tests for tests in promises)
