"""compare's page, opened in headless Chromium, and its SVG and CSV."""

import csv
import json
import os
import shutil
import subprocess
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from program import PROGRAM, attempt

NAMES = [b'<b>"x".txt', b"<!--<script></script>{{script}}&amp;.txt", b"\xff\x01.txt"]
SHOWN = '<b>"x".txt, <!--<script></script>{{script}}&amp;.txt, \ufffd\ufffd.txt'
SMALL = ["--device", "cpu", "--layers", 2, "--width", 32]


def compare(folder, names, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        names = [os.fsdecode(name) for name in names]
        for path in (folder / name for name in names):
            path.parent.mkdir(exist_ok=True)
            path.write_text("the tape keeps two numbers a row\n" * 50)
        outputs = ["--report", "r.html", "--svg", "r.svg", "--csv", "r.csv"]
        result = attempt("compare", *SMALL, *outputs, *flags, "--data", *names)
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(folder=folder, rows=[json.loads(line) for line in result.stdout.splitlines()])


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    flags = ["--context", 64, 256, 1024, "--recompute", "none", "block", "--memory-limit", "24MiB"]
    made = compare(tmp_path_factory.mktemp("report"), NAMES, *flags)
    assert [row["status"] for row in made.rows[-4:]] == ["ok", "out_of_memory"] * 2
    return made


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a report. The test then fails on any console message, and on any request but for the page."""
    pages, noise = [], []

    def open_page(report, **options):
        url = (report.folder / "r.html").as_uri()
        page = browser.new_page(offline=True, **options)
        page.on("console", noise.append)
        page.on("pageerror", noise.append)
        page.on("request", lambda request: request.url == url or noise.append(request))
        page.set_default_timeout(10_000)
        page.goto(url)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        assert not any(
            word in page.inner_html("figure") + page.inner_text("body") for word in ["NaN", "null"]
        )
        page.close()
    assert noise == []


def size(count):
    power = (count.bit_length() - 1) // 10
    return f"{count} B" if count < 1024 else f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def name(row):
    return row["attention"] + ("" if row["recompute"] == "none" else "+" + row["recompute"])


def test_figures_are_those_of_the_json(report, visit):
    page = visit(report)
    lines = page.locator("#rows tr").all_inner_texts()[1:]
    times = page.locator("#times .bar").all_inner_texts()
    tips = page.locator(".wide title").all_text_contents()
    for row, line, time in zip(report.rows, lines, times, strict=True):
        cells, point = line.split("\t"), f"{name(row)} at {row['context']}"
        assert cells[:2] == [str(row["context"]), name(row)]
        page.select_option("#context", str(row["context"]))
        timelines, saved = page.inner_text("#timelines"), page.inner_text("#saved")
        if row["status"] == "ok":
            peak, *sizes = (
                size(row[f"{key}_bytes"]) for key in ["peak", "attention_saved", "saved", "model"]
            )
            step = f"{row['step_ms']:.1f} ms"
            assert cells[2:8] == [peak, step, *sizes, f"{row['loss']:.4f}"]
            assert time.split("\n") == [name(row), step]
            assert f"{point}: {peak}" in tips and f"{name(row)}\npeak {peak}" in timelines
            assert f"{name(row)}\n{sizes[1]} in all" in saved
        else:
            planned = f"would take {size(row['planned_peak_bytes'])}"
            assert cells[2:] == [f"out of memory: it {planned}"]
            assert f"{point} {planned}" in tips and planned in timelines
    assert "limit 24.0 MiB" in page.text_content(".wide")


def test_the_pointer_names_the_op_and_its_tensor(report, visit):
    page = visit(report)
    unfused = report.rows[5]
    assert page.input_value("#context") == "256"
    plot, readout = page.locator(".plot").nth(1), page.locator(".readout").nth(1)
    plot.scroll_into_view_if_needed()
    box, count = plot.bounding_box(), int(readout.inner_text().split(" of ")[-1].split()[0])
    seen = []
    for op in range(count):
        page.mouse.move(box["x"] + box["width"] * (op + 0.5) / count, box["y"] + 100)
        seen.append(readout.inner_text())
        assert f"after op {op + 1} of" in seen[-1]
        if "backward" in seen[-1].split("\n")[0]:
            break
    assert any(
        text.startswith("softmax in block1/attention/softmax\nwrote f32 [1, 4, 256, 256]") for text in seen
    )
    assert size(unfused["saved_bytes"]) in seen[-1].split("\n")  # as backward starts
    plot.press("ArrowLeft")
    assert readout.inner_text() == seen[-2]
    largest = page.locator("#saved > div").nth(1).locator(".bar").first.inner_text()
    assert "y of softmax" in largest and size(unfused["attention_saved_bytes"]) in largest


def test_it_fits_a_phone_and_follows_its_theme(report, visit):
    backgrounds = set()
    for theme in ["light", "dark"]:
        page = visit(report, viewport={"width": 390, "height": 844}, has_touch=True, color_scheme=theme)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    page.locator(".plot").first.tap(position={"x": 1, "y": 100})
    assert page.locator(".readout").first.inner_text().startswith("embedding\n")


def test_file_names_are_text_in_the_page(report, visit):
    page = visit(report)
    assert page.inner_text("#data") == SHOWN
    assert page.locator("script").count() == 2 and page.locator("#data *, desc *").count() == 0


@pytest.mark.parametrize("flags", [["--attention", "tiled"], ["--memory-limit", "1KiB"]])
def test_one_row_or_none_that_ran(tmp_path, visit, flags):
    made = compare(tmp_path, [b"a.txt"], "--context", 32, *flags)
    page = visit(made)
    assert page.locator("#timelines > div").count() == len(made.rows)
    assert page.locator(".plot").count() == sum(row["status"] == "ok" for row in made.rows)


def test_svg_and_csv(report):
    chart = ElementTree.parse(report.folder / "r.svg")
    assert chart.findtext("{*}desc") == f"Data: {SHOWN}"
    with open(report.folder / "r.csv", encoding="utf-8", newline="") as file:
        lines = list(csv.DictReader(file))
    for row, line in zip(report.rows, lines, strict=True):
        assert line.pop("data") == SHOWN
        assert {key: type(row[key])(text) if text else None for key, text in line.items()} == row


def test_a_name_is_no_formula(tmp_path):
    compare(tmp_path, [b"=1+1"], "--context", 8)
    assert (tmp_path / "r.csv").read_text().endswith(',"\'=1+1"\n')


def test_a_bad_path_is_refused_before_any_step(tmp_path):
    for bad in [tmp_path / "absent" / "r.csv", tmp_path, tmp_path / "." / "r.svg"]:
        result = attempt("compare", "--svg", tmp_path / "r.svg", "--csv", bad)
        assert (result.returncode, result.stdout) == (1, "") and f"cannot write {bad}" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_loss_curves_show_each_run_as_its_metrics_have_it(tmp_path, visit):
    names = ['<b>"x"&amp;{{rows}}', "second"]
    (tmp_path / "a.txt").write_text("the tape keeps two numbers a row\n" * 200)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        for steps, run_name in zip([40, 20], names, strict=True):
            flags = ["--data", "a.txt", "--steps", steps, "--eval-every", 10, "--out", run_name]
            assert attempt("train", *SMALL, *flags).returncode == 0
        result = subprocess.run([PROGRAM, "report", *names, "--out", "r.html", "--svg", "r.svg"])
    assert result.returncode == 0

    page = visit(SimpleNamespace(folder=tmp_path))
    tips = page.locator(".wide").nth(1).locator("title").all_text_contents()
    for run_name, line in zip(names, page.locator("#runs tr").all_inner_texts()[1:], strict=True):
        rows = [json.loads(row) for row in (tmp_path / run_name / "metrics.jsonl").read_text().splitlines()]
        last, cells = rows[-1], line.split("\t")
        assert cells[:3] == [run_name, str(last["step"]), f"{last['seconds']:.1f}"]
        assert (cells[4], cells[6]) == (f"{last['val_loss']:.4f}", f"{last['bits_per_byte']:.4f}")
        evaluated = [row for row in rows if row["val_loss"]]
        assert [tip for tip in tips if tip.startswith(run_name)] == [
            f"{run_name}: {row['val_loss']:.4f} at {row['step']}" for row in evaluated
        ]
    assert names[0] in "".join(ElementTree.parse(tmp_path / "r.svg").getroot().itertext())
