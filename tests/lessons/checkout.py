"""Runs the commands that the lessons tell a student to run."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
NUMBERS = range(1, 10)


def run(*arguments):
    return subprocess.run([ROOT / "run", *map(str, arguments)], capture_output=True, text=True)


def page_of(number):
    (page,) = ROOT.glob(f"docs/lessons/{number}-*.md")
    return page.read_text(encoding="utf-8")
