"""Where the pictures get their numbers."""

import functools
import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


@functools.cache
def lesson(number: int, *arguments: str) -> str:
    """What a lesson's program prints. We hide any GPU, so that a dry run is always an H100's."""
    command = [str(ROOT / "run"), "lesson", str(number), *arguments]
    return subprocess.check_output(command, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def table(text: str, heading: str) -> list[list[str]]:
    """The words of each line after the one that starts with `heading`, up to a blank line or a claim."""
    lines = find(rf"^{heading}.*\n((?:(?!ok:)(?!```).+\n)+)", text)
    return [line.split() for line in lines.splitlines()]


def find(pattern: str, text: str) -> str:
    """The pattern's first group."""
    match = re.search(pattern, text, re.MULTILINE)
    if not match:
        raise ValueError(f"nothing matches {pattern!r} in:\n{text}")
    return match[1]


def constant(name: str, text: str) -> int:
    return int(find(rf"\b{name} = (\d+)", text))
