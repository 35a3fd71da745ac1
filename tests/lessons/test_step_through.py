"""The step-through page, in headless Chromium. Its numbers are checked against the library's."""

import itertools
import re

import pytest
from checkout import ROOT, run

np = pytest.importorskip("numpy")
safetensors = pytest.importorskip("safetensors.numpy")

PAGE = ROOT / "docs" / "lessons" / "step-through.html"
T, D = 8, 2
SIZES, ORDERS = [1, 2, 4, 8], ["queries", "keys"]


def library(folder, inputs, intervals=None):
    """The fused op's results for the page's matrices, with a row for each token."""
    tensors = {name.lower(): np.array(rows, float).reshape(1, -1, 1, D) for name, rows in inputs.items()}
    if intervals is not None:
        tensors["intervals"] = intervals
    safetensors.save_file(tensors, folder / "in.safetensors")
    result = run("attend", folder / "in.safetensors", folder / "out.safetensors", "--device", "cpu")
    assert result.returncode == 0, result.stderr
    results = safetensors.load_file(folder / "out.safetensors")
    return {name: x.reshape(-1, 1 if name in "ml" else D) for name, x in results.items()}


def choose(page, direction, size, outer, pattern):
    for control, value in [("#pass", direction), ("#size", size), ("#outer", outer), ("#pattern", pattern)]:
        page.select_option(control, str(value))


def shown(page, memory, name):
    """A matrix as the page shows it. Of "old → new", it takes the new value."""
    rows = page.locator(f"#{memory} table[data-name='{name}'] tr").all_inner_texts()
    return np.array(
        [[float(re.sub(".* ", "", cell).replace("−", "-")) for cell in row.split("\t")[1:]] for row in rows]
    )


@pytest.mark.parametrize("pattern", ["none", "causal", "prefix", "window", "documents"])
def test_every_setting_ends_with_the_librarys_results(visit, tmp_path, pattern):
    page = visit(PAGE)
    sees = np.array(page.evaluate(f"matrix(T, T, PATTERNS.{pattern})"))
    keys = np.arange(T) * np.ones((T, 1))
    intervals = np.stack([keys, keys + sees], -1).astype(np.int32)  # one for each key, empty if it is hidden
    expected = library(tmp_path, page.evaluate("INPUTS"), intervals)
    for direction, size, outer in itertools.product(["forward", "backward"], SIZES, ORDERS):
        choose(page, direction, size, outer, pattern)
        page.click("#last")
        hbm = page.evaluate("steps[at].hbm")
        for name in ["O"] if direction == "forward" else ["dQ", "dK", "dV"]:
            np.testing.assert_allclose(hbm[name], expected[name.lower()], atol=1e-12)
            np.testing.assert_allclose(shown(page, "hbm", name), expected[name.lower()], atol=0.00501)
        np.testing.assert_allclose(
            hbm["m"] + np.log(hbm["l"]), expected["m"] + np.log(expected["l"]), atol=1e-12
        )
        visited = sees.reshape(T // size, size, -1, size).any((1, 3)).sum()
        assert page.locator("#grid .skipped").count() == T * T - size**2 * visited
        assert "NaN" not in page.evaluate("JSON.stringify(steps, (_, x) => (Number.isNaN(x) ? 'NaN' : x))")
        assert page.locator("#grid .skipped, #grid .done").count() == T * T


def test_after_each_tile_m_l_and_u_are_those_of_the_keys_so_far(visit, tmp_path):
    page = visit(PAGE)
    inputs = page.evaluate("INPUTS")
    so_far = {
        keys: library(tmp_path, {"Q": inputs["Q"], "K": inputs["K"][:keys], "V": inputs["V"][:keys]})
        for keys in [2, 4, 6, 8]
    }
    for outer in ORDERS:
        choose(page, "forward", 2, outer, "none")
        updates = [
            (at, step["sram"])
            for at, step in enumerate(page.evaluate("steps"))
            if "shrink" in step["changes"]
        ]
        assert len(updates) == 16
        for at, sram in updates:
            rows, keys = slice(sram["Q"]["first"], sram["Q"]["first"] + 2), sram["K"]["first"] + 2
            m, total, u = (np.array(sram[name]["values"]) for name in "mlu")
            expected = {name: x[rows] for name, x in so_far[keys].items()}
            np.testing.assert_allclose(m + np.log(total), expected["m"] + np.log(expected["l"]), atol=1e-12)
            np.testing.assert_allclose(u / total, expected["o"], atol=1e-12)
            page.locator("#slider").fill(str(at))
            np.testing.assert_allclose(shown(page, "sram", "m"), m, atol=0.00501)
            np.testing.assert_allclose(shown(page, "sram", "l"), total, atol=0.00501)


def test_the_bytes_are_those_of_lesson_4s_formulas(visit):
    page = visit(PAGE)
    for size in SIZES:
        sweeps = T // size
        numbers = {  # loaded, and stored
            "queries": (T * D + sweeps * 2 * T * D, T * D + 2 * T),
            "keys": (2 * T * D + sweeps * (2 * T * D + 2 * T), sweeps * (T * D + 2 * T)),
            "unfused": (T * D + sweeps * 2 * T * D + 2 * T * T, T * D + 2 * T * T),
        }
        for outer in ORDERS:
            choose(page, "forward", size, outer, "none")
            page.click("#last")
            assert [int(page.inner_text(name)) for name in ["#loaded", "#stored"]] == [
                4 * n for n in numbers[outer]
            ]
        totals = page.locator("#totals tr").nth(1 + SIZES.index(size)).inner_text().split()
        assert totals == [str(size), *(str(4 * sum(pair)) for pair in numbers.values())]


def test_the_keyboard_alone_can_do_everything(visit):
    page = visit(PAGE)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return [int(number) for number in re.findall(r"\d+", page.inner_text("#position"))]

    assert press("ArrowLeft", "ArrowRight", "ArrowRight", "ArrowLeft")[0] == 1
    press("Tab", "ArrowDown", "Tab", "ArrowDown", "Tab", "ArrowDown", "Tab", "ArrowDown")
    assert page.evaluate("settings()") == {
        "pass": "backward",
        "size": 4,
        "outer": "keys",
        "pattern": "causal",
    }
    at, last = press("Tab", "Tab", "Tab", "Enter", "Space")  # past First and Back, to Next
    assert at == 2
    assert press("Tab", "Enter", "ArrowRight")[0] == last
    assert press("Tab", "Home", "ArrowRight")[0] == 1  # on the slider
    stories = set()
    for step in range(2, last + 1):
        assert press("ArrowRight")[0] == step
        stories.add(page.inner_text("#story"))
        assert not re.search("NaN|undefined", page.inner_text("main") + page.inner_text("#story"))
    assert any(story.startswith("Skip the tile of queries 0 to 3 and keys 4 to 7") for story in stories)


def test_it_fits_a_phone_and_follows_its_theme(visit):
    backgrounds = set()
    for theme in ["light", "dark"]:
        page = visit(PAGE, viewport={"width": 390, "height": 844}, has_touch=True, color_scheme=theme)
        for direction, size in itertools.product(["forward", "backward"], [2, 8]):
            choose(page, direction, size, "queries", "causal")
            for _ in range(5):
                page.tap("#next")
            assert page.inner_text("#position").startswith("Step 5 ")
            assert page.evaluate("document.documentElement.scrollWidth") == 390
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
