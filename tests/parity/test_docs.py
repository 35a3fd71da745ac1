"""The docs' links lead somewhere, and their code compiles, as does that of the last release."""

import re
import subprocess
from pathlib import Path

import pytest
from program import PROGRAM

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
QUOTING_PAGES = [
    *(ROOT / "docs" / name for name in ("api.md", "architecture.md", "models.md")),
    *sorted(ROOT.glob("docs/lessons/[0-9]*.md")),
]
SOURCE_FOLDERS = ["examples", "core", "autograd", "ops", "models", "train", "tests"]
LIBRARY = SOURCE_FOLDERS[1:-1]
RELEASE = "be7c9c3"
# What the snippets take for granted.
SURROUNDINGS = """
#include <flashtape/flashtape.h>
#include <flashtape/program.h>
#include <iostream>
extern std::vector<ft::Batch> batches;
extern ft::GptConfig config;
extern ft::Dataset training, held_out;
extern ft::Tensor q, k, v;
"""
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


def sources_in(root, folders):
    paths = [path for folder in folders for path in (root / folder).rglob("*")]
    return [unindented(read(path)) for path in paths if path.suffix in {".h", ".cpp", ".cu", ".cuh"}]


def snippets_of(page):
    return [code for language, code in FENCED.findall(read(page)) if language == "cpp"]


def is_excerpt(snippet, sources):
    return any(unindented(snippet) in source for source in sources)


def compile_errors(*arguments, source=None):
    includes = [f"-I{PROGRAM.parent / folder}" for folder in ("include", "forwarding")]
    command = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        "-Wall",
        "-Werror",
        "-Wno-unused",
        "-I/usr/include/eigen3",
        *includes,
        *arguments,
    ]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    return result.stderr if result.returncode != 0 else ""


def errors_in_snippets(snippets):
    """Compiles each as the body of a function."""
    bodies = [re.sub(r"^#include .*$", "", snippet, flags=re.M) for snippet in snippets]
    functions = "".join(f"void snippet{number}() {{\n{body}}}\n" for number, body in enumerate(bodies))
    return compile_errors("-x", "c++", "-", source=SURROUNDINGS + functions)


@pytest.fixture(scope="module")
def sources():
    return sources_in(ROOT, SOURCE_FOLDERS)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "README.md", "docs", "examples", *LIBRARY], cwd=ROOT, capture_output=True
    )
    if archive.returncode != 0:
        pytest.skip(f"the checkout's history lacks {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if ":" not in link and not resolves(page, link)] == []


@pytest.mark.parametrize("page", QUOTING_PAGES, ids=name_of)
def test_code_blocks_are_excerpts(page, sources):
    assert snippets_of(page), "the page shows no code"
    for snippet in snippets_of(page):
        assert is_excerpt(snippet, sources), f"no source file has:\n{snippet}"


def test_every_snippet_that_no_source_file_has_compiles(sources):
    snippets = [each for page in PAGES for each in snippets_of(page) if not is_excerpt(each, sources)]
    assert len(snippets) >= 7 and errors_in_snippets(snippets) == ""
    assert "no_such_member" in errors_in_snippets(["config.no_such_member = 1;\n"])


def test_the_releases_snippets_and_examples_compile(release, sources):
    """What is unchanged is compiled with today's. An excerpt of the library is no user's program."""
    known = sources + sources_in(release, ["examples", *LIBRARY])
    pages = [release / "README.md", *release.glob("docs/**/*.md")]
    snippets = [each for page in pages for each in snippets_of(page) if not is_excerpt(each, known)]
    assert len(snippets) >= 7 and errors_in_snippets(snippets) == ""

    def has_changed(path):
        today = ROOT / path.relative_to(release)
        return not today.exists() or today.read_bytes() != path.read_bytes()

    examples = release / "examples"
    changed = [path for path in examples.rglob("*") if path.suffix in {".h", ".cpp"} and has_changed(path)]
    for program in examples.rglob("*.cpp") if any(path.suffix == ".h" for path in changed) else changed:
        assert compile_errors(program) == ""


def test_slurms_commands_and_times_are_as_its_manual_has_them():
    page = read(ROOT / "docs" / "parallel.md")
    launches = re.findall(r"srun --kill-on-bad-exit[^`\n]*", page)
    assert len(launches) == 2 and all("--mpi=pmix" in launch for launch in launches)
    assert "`KillWait`, which is 30 seconds by default" in " ".join(page.split())
