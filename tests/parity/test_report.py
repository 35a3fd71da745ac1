"""compare's page, opened in headless Chromium, and its SVG and CSV."""

import csv
import json
import os
import re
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
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    return SimpleNamespace(folder=folder, page=folder / "r.html", rows=rows)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    flags = ["--context", 64, 256, 1024, "--recompute", "none", "block", "--memory-limit", "24MiB"]
    made = compare(tmp_path_factory.mktemp("report"), NAMES, *flags)
    assert [row["status"] for row in made.rows[-4:]] == ["ok", "out_of_memory"] * 2
    return made


def size(count):
    power = (count.bit_length() - 1) // 10
    return f"{count} B" if count < 1024 else f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def name(row):
    return row["attention"] + ("" if row["recompute"] == "none" else "+" + row["recompute"])


def test_figures_are_those_of_the_json(report, visit):
    page = visit(report.page)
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
    page = visit(report.page)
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
        text.startswith("softmax in block1/attention/softmax\nwrote P, f32 [1, 4, 256, 256]") for text in seen
    )
    assert size(unfused["saved_bytes"]) in seen[-1].split("\n")  # as backward starts
    plot.press("ArrowLeft")
    assert readout.inner_text() == seen[-2]
    largest = page.locator("#saved > div").nth(1).locator(".bar").first.inner_text()
    assert largest.startswith("P, attention's") and size(unfused["attention_saved_bytes"]) in largest


@pytest.mark.parametrize(
    "model", [["--form", "gpt2"], ["--form", "llama", "--qk-norm"]], ids=["gpt2", "llama"]
)
def test_every_large_saved_tensor_has_a_students_name(tmp_path, visit, model):
    made = compare(tmp_path, [b"a.txt"], "--context", 128, "--recompute", "none", "qkv", "block", *model)
    saved = visit(made.page).inner_text("#saved")
    assert "Q, K and V" in saved and "P, attention's probabilities" in saved
    assert "which" not in saved  # as in: "y", which softmax saved


def test_the_findings_say_what_is_compared_with_what(report, visit):
    fused, unfused = report.rows[:2]
    first = visit(report.page).locator("#findings li").first.inner_text()
    assert first.startswith("At context 64, unfused compared with fused: ")
    for key in ["attention_saved_bytes", "peak_bytes"]:
        assert f"{size(unfused[key])} against {size(fused[key])}" in first


def test_the_live_bytes_are_drawn_to_their_axis(report, visit):
    plot = visit(report.page).locator(".plot").nth(1)
    zero, *_, highest = plot.locator(".tick").all()
    assert zero.inner_text() == "0 B" and highest.inner_text().endswith(" MiB")

    def height(line):
        return zero.bounding_box()["y"] - line.bounding_box()["y"]

    peak = float(highest.inner_text().split()[0]) * 2**20 * height(plot.locator(".peak")) / height(highest)
    assert peak == pytest.approx(report.rows[5]["peak_bytes"], rel=0.02)


def test_the_keyboard_reaches_every_control(report, visit):
    page = visit(report.page)
    press = page.keyboard.press
    press("Tab")
    assert "linear axes" in page.locator("figure:visible").text_content()
    press("ArrowDown")
    assert "logarithmic axes" in page.locator("figure:visible").text_content()
    press("Tab")
    press("ArrowUp")
    assert page.inner_text("#chosen") == "64"
    press("Tab")
    press("Home")
    press("ArrowRight")
    assert "after op 2 of" in page.locator(".readout").first.inner_text()
    press("End")
    assert page.locator(".readout").first.inner_text().startswith("optimizer")
    for _ in range(page.locator(".plot").count()):
        press("Tab")
    assert page.locator(":focus > #rows").count() == 1


def marks_of(chart):
    """The (x, y) of each mark, by its series and context."""
    marks = {}
    for path in ElementTree.parse(chart).findall("{*}path"):
        series, context = re.match(r"(\w+) at (\d+)", path.findtext("{*}title")).groups()
        marks[series, int(context)] = tuple(map(int, re.findall(r"\d+", path.get("d"))[:2]))
    return marks


def test_linear_axes_are_linear(tmp_path):
    made = compare(tmp_path, [b"a.txt"], "--context", 64, 128, 512, "--axes", "linear")
    marks = marks_of(tmp_path / "r.svg")
    (x0, y0), (x1, y1), (x2, y2) = (marks["unfused", context] for context in [64, 128, 512])
    peak0, peak1, peak2 = (row["peak_bytes"] for row in made.rows[1::2])
    assert (x1 - x0) / (x2 - x0) == pytest.approx((128 - 64) / (512 - 64), abs=0.01)
    assert (y1 - y0) / (y2 - y0) == pytest.approx((peak1 - peak0) / (peak2 - peak0), abs=0.01)


@pytest.mark.parametrize("axes", ["linear", "log"])
def test_a_far_limit_does_not_squeeze_the_curves(tmp_path, axes):
    compare(tmp_path, [b"a.txt"], "--context", 64, 512, "--memory-limit", "1GiB", "--axes", axes)
    heights = [y for _, y in marks_of(tmp_path / "r.svg").values()]
    assert max(heights) - min(heights) > 180  # of the plot's 260 pixels
    assert "limit 1.0 GiB, far above this chart" in (tmp_path / "r.svg").read_text()


def test_it_fits_a_phone_and_follows_its_theme(report, visit):
    backgrounds = set()
    for theme in ["light", "dark"]:
        page = visit(report.page, viewport={"width": 390, "height": 844}, has_touch=True, color_scheme=theme)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    page.locator(".plot").first.tap(position={"x": 1, "y": 100})
    assert page.locator(".readout").first.inner_text().startswith("embedding\n")


def test_file_names_are_text_in_the_page(report, visit):
    page = visit(report.page)
    assert page.inner_text("#data") == SHOWN
    assert page.locator("script").count() == 2 and page.locator("#data *, desc *").count() == 0


@pytest.mark.parametrize("flags", [["--attention", "tiled"], ["--memory-limit", "1KiB"]])
def test_one_row_or_none_that_ran(tmp_path, visit, flags):
    made = compare(tmp_path, [b"a.txt"], "--context", 32, *flags)
    page = visit(made.page)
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

    page = visit(tmp_path / "r.html")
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
