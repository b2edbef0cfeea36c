"""What the manual points at exists."""

import re

import pytest

from testbed.resource import PROJECT_ROOT
from tests.docs.pages import PAGES, prose

DOCUMENTS = [*PAGES.values(), PROJECT_ROOT / "CHANGELOG.md"]
DOCUMENTS += PROJECT_ROOT.glob("examples/*/*.md")

each_document = pytest.mark.parametrize(
    "document", sorted(DOCUMENTS), ids=lambda path: str(path.relative_to(PROJECT_ROOT))
)


def relative_links(document):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(document)) if "://" not in link]


def anchors(document):
    headings = re.findall(r"^#+ (.*)", prose(document), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_document
def test_links_lead_somewhere(document):
    for link in relative_links(document):
        path, _, anchor = link.partition("#")
        target = document.parent / path if path else document
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_document
def test_make_targets_exist(document):
    targets = re.findall(r"^([\w-]+):", (PROJECT_ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:^|`)make ([\w-]+)", document.read_text(), re.MULTILINE)
    assert set(named) <= set(targets)


def test_the_readme_leads_to_every_page():
    linked = {PROJECT_ROOT / link for link in relative_links(PAGES["README"])}
    assert set(PAGES.values()) - linked == {PAGES["README"]}


def test_the_files_that_the_architecture_names_exist():
    package = PROJECT_ROOT / "celery_redislock"
    text = PAGES["architecture"].read_text()
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    paths += [f"storage/lua/{script}" for script in re.findall(r"\w+\.lua", text)]
    missing = [p for p in paths if not ((package / p).exists() or (PROJECT_ROOT / p).exists())]
    assert paths and not missing
