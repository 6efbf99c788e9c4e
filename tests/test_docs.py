"""The manual's links resolve, and the files and identifiers on its architecture page exist."""

import re

import pytest
from helpers import PROJECT_DIRECTORY

MANUAL_PAGES = sorted((PROJECT_DIRECTORY / "docs").glob("*.md"))
README = PROJECT_DIRECTORY / "README.md"


def read_prose(page):
    """Return the Markdown of page without its fenced code."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_links(page):
    """Return the target path and the anchor of each relative link in page."""
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in links]


def list_anchors(page):
    """Return the anchors that GitHub gives the headings of page."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [README, PROJECT_DIRECTORY / "CHANGELOG.md", *MANUAL_PAGES], ids=lambda page: page.name
)
def test_links_and_anchors_resolve(page):
    for target, anchor in list_links(page):
        assert target.exists(), target
        assert not anchor or anchor in list_anchors(target), (target, anchor)


def test_the_readme_links_to_every_page():
    assert set(MANUAL_PAGES) <= {target for target, _ in list_links(README)}


def test_the_architecture_page_names_existing_files_and_identifiers():
    text, source_directory = (
        read_prose(PROJECT_DIRECTORY / "docs" / "architecture.md"),
        PROJECT_DIRECTORY / "binned_monitor",
    )
    paths = re.findall(r"`([\w/]+\.py)`", text)
    identifiers = set(re.findall(r"`(\w+)[`.(]", re.sub(r"`[\w/]+\.py`", "", text)))
    source_words = {
        word for path in source_directory.rglob("*.py") for word in re.findall(r"\w+", path.read_text(encoding="utf-8"))
    }
    assert paths and identifiers
    assert [
        path for path in paths if not (PROJECT_DIRECTORY / path).exists() and not (source_directory / path).exists()
    ] == []
    assert identifiers - source_words == set()
