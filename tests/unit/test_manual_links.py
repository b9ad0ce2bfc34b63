"""Every relative link in the manual leads to a file that exists, and to a heading that it has."""

import re

import pytest

from tests.support.rigs import REPOSITORY

TOP_PAGES = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "tests/README.md")
PAGES = [*(REPOSITORY / name for name in TOP_PAGES), *sorted(REPOSITORY.glob("docs/**/*.md"))]


def prose(page):
    """The page without its blocks of code, whose comments would pass for headings."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings. A repeated heading gets a number."""
    found = set()
    for heading in re.findall(r"(?m)^#+ (.+)", prose(page)):
        plain = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        anchor = plain
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{plain}-{repeats}"
        found.add(anchor)
    return found


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or anchor in anchors(target)


def broken_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    relative = [link for link in links if not re.match(r"[a-z]+:", link)]
    return [link for link in relative if not resolves(link, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# `config.toml`, and more\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#configtoml-and-more", "other.md#twice-1", "#top", "https://example.org/#nothing"]
    bad = ["missing.md", "other.md#comment", "other.md#twice-2", "#bottom"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n\n" + " ".join(f"[text]({link})" for link in [*good, *bad]))
    assert broken_links(page) == bad
