import shutil

import pytest
from matplotlib.figure import Figure


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(autouse=True)
def images_only_for_a_browser(request, monkeypatch):
    """The page's plots are drawn, but laid out and saved only if a test opens the page. That takes most of the time."""

    def data_url(panel):
        panel.draw(Figure().add_subplot())
        return "data:,"

    if "browser" not in request.fixturenames:
        monkeypatch.setattr("acfg.report.plots.data_url", data_url)
