"""Which tests may be skipped, and headless Chromium for the tests of pages."""

import os
import shutil

import pytest

# What a machine may lack although it can download and install anything.
MAY_BE_MISSING = ("GPU", "FLASHTAPE_TEST_DATA", "the checkout's history")


def refuse_skip(report):
    if report.skipped and os.environ.get("FLASHTAPE_TEST_STRICT"):
        reason = report.longrepr[2]
        if not any(word in reason for word in MAY_BE_MISSING):
            report.outcome, report.longrepr = "failed", f"FLASHTAPE_TEST_STRICT forbids this. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip((yield))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a file. The test then fails on any console message, and on any request but for that file."""
    pages, noise = [], []

    def open_page(path, **options):
        url = path.as_uri()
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
        shown = page.locator("figure").evaluate_all("all => all.map(figure => figure.innerHTML).join()")
        shown += "".join(page.locator("body").all_inner_texts())
        assert not any(word in shown for word in ["NaN", "null", "undefined"])
        page.close()
    assert noise == []
