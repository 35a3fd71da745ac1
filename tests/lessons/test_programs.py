"""Each lesson's program prints what its page shows."""

import re

import pytest
from checkout import NUMBERS, page_of, run

# What depends on the processor or its threads: the peaks of lesson 2, rounding errors, training and timings.
VARYING = {
    2: r"\S+ MiB(?= +[\d.]+$)",
    5: r"\de[-+]\d\d",
    6: r"^NVIDIA[^;]*| [\d. ]+[MG]iB +\S+$",
    7: r"(?<=loss )[\d.]+|^\d+(?= of 200)",
}


def lines_of(text, number):
    return [line.split() for line in re.sub(VARYING.get(number, "$^"), "", text, flags=re.M).splitlines()]


@pytest.mark.parametrize("number", NUMBERS)
def test_the_page_shows_what_the_program_prints(number, monkeypatch):
    if number == 8:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Its dry runs are then an H100's, as on the page.
    result = run("lesson", number)
    assert result.returncode == 0, result.stdout + result.stderr
    if result.stdout.startswith("skipped"):
        pytest.skip(result.stdout)
    shown = re.search(rf"\./run lesson {number}\n```\n\n```text\n(.*?)```", page_of(number), re.S)[1]
    assert "ok: " in result.stdout and lines_of(result.stdout, number) == lines_of(shown, number)


def test_run_lists_the_lessons_and_refuses_any_other():
    listed = run("lesson")
    assert listed.returncode == 0
    assert re.findall(r"^(\d)\. .* docs/lessons/", listed.stdout, re.M) == [str(number) for number in NUMBERS]
    for number in ["10", "0", "*", "three", "", "../1"]:
        refused = run("exercise", number)
        assert (refused.returncode, refused.stdout) == (2, "")
        assert refused.stderr.startswith("There is no lesson") and listed.stdout in refused.stderr
