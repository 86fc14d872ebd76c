"""The dashboard, opened from disk in headless Chromium."""

import shutil

import pytest

from perf.commands import main
from perf.results import OURS, Timing
from tests.perf.samples import measurement, run, saved, timing

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

MARKUP = '"></script><img src=x onerror="window.ran = 1">'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


def assignment(name, seconds):
    timings = timing(OURS, seconds), timing("torchvision", 0.03), Timing("torch.compile", "skipped")
    return measurement(*timings, name=f"assign_boxes/{name}")


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        browser.close()


def opened(browser, folder, *runs):
    """The page, on which nothing may fail and which may ask for nothing but itself."""
    for number, each in enumerate(runs):
        saved(folder / f"{number}.json", each)
    path, page, problems = folder / "dashboard.html", browser.new_page(), []
    assert main(["dashboard", str(folder), "--out", str(path)]) == 0
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: problems.append(request.url))
    page.goto(path.as_uri())
    yield page
    assert set(problems) == {path.as_uri()}


@pytest.fixture(scope="module")
def _page(browser, tmp_path_factory):
    sweep = (measurement(family="scatter", dtype="bfloat16", size=size) for size in (1, 10))
    hostile = measurement(
        timing(OURS, 1), timing(MARKUP, 2, note=MARKUP), name=MARKUP, dtype=MARKUP
    )
    yield from opened(
        browser,
        tmp_path_factory.mktemp("dashboard"),
        run(assignment("ssd300", 2e-3), commit="older"),
        run(
            assignment("ssd300", 1e-3), assignment("retinanet", 5e-4), *sweep, commit="newer", day=2
        ),
        run(hostile, gpu=MARKUP, commit=MARKUP),
        run(measurement(), gpu=None),
    )


@pytest.fixture
def page(_page):
    _page.reload()
    return _page


def rows(page, text=""):
    found = page.locator("tr:visible", has=page.locator("td"), has_text=text)
    return [row.split("\t") for row in found.all_inner_texts()]


def test_targets(page):
    assert page.inner_text(".tally:visible").startswith("1 met, 1 missed, ")
    padded = rows(page, "assign_boxes/retinanet:") + rows(page, "assign_boxes/ssd300:")
    assert [row[2:] for row in padded] == [
        ["50x torchvision", "met", "60.00x"],
        ["5x torch.compile", "not measured", "torch.compile: skipped"],
        ["50x torchvision", "missed", "30.00x"],
    ]


def test_timings_and_filters(page):
    page.click("text=Timings")
    assert rows(page, "assign_boxes/ssd300:")[0][-3:] == ["torchvision", "30.0 ms", "30.00x"]
    assert rows(page, "nms/retinanet") == [["nms/retinanet:float32", "not measured"]]
    assert not page.locator("text=skipped: >> visible=true").count()
    page.click(".summary:visible")
    assert page.locator("text=skipped: >> visible=true").count() == 1

    page.select_option("#family", "scatter")
    page.select_option("#dtype", "bfloat16")
    assert page.locator(".summary:visible").count() == 2
    assert all(row[0].endswith(":bfloat16") for row in rows(page))
    page.select_option("#family", "matching")
    assert (rows(page), page.inner_text(".none:visible")) == ([], "Not measured.")


def test_curves_history_and_static_figures(page):
    page.click("button:text('Curves')")
    assert page.locator("img:visible").evaluate("image => image.naturalWidth") > 0
    page.click("button:text('History')")
    (row,) = rows(page, "assign_boxes/ssd300")
    assert row[-3:] == ["2.00 ms at older", "1.00 ms at newer", "0.50x"]
    page.click("button:text('Static')")
    assert rows(page, "add/row:int8")[0][1:3] == ["1", "0"]
    page.click("button:text('Limits')")
    assert ["box_iou", "instructions"] in [row[:2] for row in rows(page)]


def test_the_cpu_path_is_labelled(page):
    page.select_option("#hardware", "CPU path on Made-up CPU, 1 thread")
    assert "says nothing of the kernels" in page.inner_text(".notice:visible")


def test_labels_stay_text(page):
    page.select_option("#hardware", MARKUP)
    page.click("text=Timings")
    page.select_option("#dtype", MARKUP)
    assert rows(page)[0][0] == f"{MARKUP}:{MARKUP}"
    assert page.evaluate("window.ran") is None


@pytest.fixture
def empty_page(browser, tmp_path):
    yield from opened(browser, tmp_path)


def test_with_no_run_nothing_is_measured(empty_page):
    assert "No GPU has been timed" in empty_page.inner_text(".notice:visible")
    assert empty_page.inner_text(".tally:visible").startswith("0 met, 0 missed, ")
