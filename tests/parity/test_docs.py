"""The docs' links lead somewhere, and the code that the lessons show is code that is compiled."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
QUOTING_PAGES = [
    *(ROOT / "docs" / name for name in ("api.md", "architecture.md", "models.md")),
    *sorted(ROOT.glob("docs/lessons/[0-9]*.md")),
]
SOURCE_FOLDERS = ["examples", "core", "autograd", "ops", "models", "train", "tests"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return FENCED.sub("", read(page))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or (target.suffix == ".md" and anchor in anchors(target)))


def unindented(code):
    """With a newline at each end, so that only whole lines match."""
    return "\n" + "".join(line.strip() + "\n" for line in code.splitlines())


@pytest.fixture(scope="module")
def sources():
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    return [unindented(read(path)) for path in paths if path.suffix in {".h", ".cpp", ".cu", ".cuh"}]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if ":" not in link and not resolves(page, link)] == []


@pytest.mark.parametrize("page", QUOTING_PAGES, ids=name_of)
def test_code_blocks_are_excerpts(page, sources):
    blocks = [code for language, code in FENCED.findall(read(page)) if language == "cpp"]
    assert blocks, "the page shows no code"
    for block in blocks:
        assert any(unindented(block) in source for source in sources), f"no source file has:\n{block}"


def test_slurms_commands_and_times_are_as_its_manual_has_them():
    page = read(ROOT / "docs" / "parallel.md")
    launches = re.findall(r"srun --kill-on-bad-exit[^`\n]*", page)
    assert len(launches) == 2 and all("--mpi=pmix" in launch for launch in launches)
    assert "`KillWait`, which is 30 seconds by default" in " ".join(page.split())
