"""Reading the manual: its pages, their Python blocks and their tables."""

import re

from testbed.resource import PROJECT_ROOT

PAGES = {path.stem: path for path in (PROJECT_ROOT / "README.md", *PROJECT_ROOT.glob("docs/*.md"))}
EXAMPLE_URL = "redis://localhost:6379/0"

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language="python"):
    return [source for kind, source in _FENCED.findall(PAGES[page].read_text()) if kind == language]


def blocks_at(page, url):
    """The page's Python, with the test's own server in place of the one that it names."""
    sources = blocks(page)
    for source in sources:
        others = set(re.findall(r"\w+://[^\s\"']+", source)) - {EXAMPLE_URL}
        assert not others, f"{page} names {others}, which no test may reach. Use {EXAMPLE_URL}."
    return [source.replace(EXAMPLE_URL, url) for source in sources]


def prose(path):
    return _FENCED.sub("", path.read_text())


def table(page, heading):
    """The body rows of the table whose first column has this heading."""
    found = re.search(
        rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", prose(PAGES[page]), re.MULTILINE
    )
    assert found, f"{page} has no table headed {heading}"
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in found[1].splitlines()]


def names(text):
    """The identifiers that stand in backticks, bare or as strings."""
    return re.findall(r'`"?(\w+)"?`', text)
