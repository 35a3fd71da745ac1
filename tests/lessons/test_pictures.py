"""The committed pictures are those that the lessons' numbers give, and their text is legible."""

import subprocess
import sys

import pytest
from checkout import NUMBERS, ROOT, page_of

FOLDER = ROOT / "docs" / "pictures"
PICTURES = sorted(FOLDER.glob("*.svg"))


def test_the_pictures_are_up_to_date(tmp_path):
    subprocess.run([sys.executable, FOLDER / "draw.py", tmp_path], check=True)
    drawn = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert sorted(drawn) == [path.name for path in PICTURES]
    assert [path.name for path in PICTURES if path.read_bytes() != drawn[path.name]] == []


@pytest.mark.parametrize("picture", PICTURES, ids=lambda path: path.name)
def test_a_lesson_shows_it_and_its_text_neither_overflows_nor_overlaps(picture, visit):
    assert any(f"](../pictures/{picture.name})" in page_of(number) for number in NUMBERS)
    page = visit(picture)
    frame = page.locator("svg").bounding_box()
    texts = page.locator("text").evaluate_all(
        "all => all.map(text => ({...text.getBoundingClientRect().toJSON(), words: text.textContent}))"
    )
    assert [a["words"] for a in texts if a["left"] < -1 or a["right"] > frame["width"] + 1] == []

    def overlap(a, b):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        return across > 1 and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 3

    assert [(a["words"], b["words"]) for i, a in enumerate(texts) for b in texts[:i] if overlap(a, b)] == []
