"""The dashboard, opened from disk in headless Chromium."""

import contextlib
import dataclasses
import shutil
from urllib.parse import urlencode

import pytest

from perf.commands import main
from perf.results import OURS, Timing
from tests.perf.samples import measurement, run, saved, timing

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

MARKUP = '"></script><img src=x onerror="window.ran = 1">'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


H100, A100, CPU = "Made-up H100", "Made-up A100", "CPU path on Made-up CPU, 1 thread"
VIEWS = "overview", "workloads", "curves", "changes", "targets", "counts"


def assignment(name, seconds, **rest):
    ours = timing(OURS, seconds, **rest)
    timings = ours, timing("torchvision", 0.03), Timing("torch.compile", "skipped")
    return measurement(*timings, name=f"assign_boxes/{name}")


def history():
    """Three commits on an H100, of which the last has one workload slower and one wrong."""
    sweep = [
        measurement(family="scatter", dtype="bfloat16", size=size, nbytes=10**6 * size)
        for size in (1, 10)
    ]
    hopeless = measurement(timing(OURS, 1), timing("torch", 0.003), name="op/hopeless")
    yardstick = timing(OURS, 3e-6), timing("torch.add", 1e-6)
    host = measurement(*yardstick, name="add/tensors-repeated", family="host")
    hostile = measurement(
        timing(OURS, 1), timing(MARKUP, 2, note=MARKUP), name=MARKUP, dtype=MARKUP
    )
    wrong = assignment("rpn", 1e-5, status="wrong", note="differs in 3 of 9 values")
    steps = [
        [assignment("ssd300", 4e-3), assignment("rpn", 2e-3), assignment("retinanet", 5e-4)],
        [assignment("ssd300", 5e-4), assignment("rpn", 1e-3), assignment("retinanet", 5e-4)],
        [assignment("ssd300", 1e-3), wrong, assignment("retinanet", 5e-4), hopeless, *sweep],
    ]
    return [
        *(run(*step, commit=f"commit{day}", day=day) for day, step in enumerate(steps, 1)),
        run(assignment("ssd300", 1e-4), gpu=A100),
        run(hostile, gpu=MARKUP, commit=MARKUP),
        run(measurement(), host, gpu=None),
    ]


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        browser.close()


@contextlib.contextmanager
def opened(browser, folder, *results):
    """The page, on which nothing may fail and which may ask for nothing but itself."""
    path, page, problems = folder / "dashboard.html", browser.new_page(), []
    assert main(["dashboard", *map(str, results), "--out", str(path)]) == 0
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: problems.append(request.url.partition("#")[0]))
    page.goto(path.as_uri())
    yield page
    assert set(problems) == {path.as_uri()}


@pytest.fixture(scope="module")
def _page(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    paths = [saved(folder / f"{number}.json", each) for number, each in enumerate(history())]
    with opened(browser, folder, folder, paths[2]) as page:
        yield page


@pytest.fixture
def page(_page):
    _page.set_viewport_size({"width": 1280, "height": 800})
    return show(_page)


def show(page, **state):
    page.goto(f"{page.url.partition('#')[0]}#{urlencode(state)}")
    page.reload()
    return page


def rows(page, table):
    found = page.locator(f"[data-table='{table}'] tbody tr")
    return found.evaluate_all("rows => rows.map(row => [...row.cells].map(x => x.textContent))")


def cards(page):
    return {x.split("\n")[0]: x.split("\n")[1:] for x in page.locator(".card").all_inner_texts()}


def test_it_opens_on_where_we_stand_what_is_behind_and_what_changed(page):
    assert page.input_value("#hardware") == H100
    found = cards(page)
    assert found["Speed-up, geometric mean"] == ["1.85x", "1 behind, 4 ahead"]
    assert (found["Wrong or failed"][0], found["Targets met"][0]) == ("1", "1 of 2")
    assert found["Got worse"] == ["2", "1 broken, 1 slower, 1 same"]
    assert rows(page, "behind") == [["op/hopeless:float32", "0.00300x", "torch"]]
    assert rows(page, "changed") == [
        ["assign_boxes/rpn:float32", "broken", "-"],
        ["assign_boxes/ssd300:float32", "slower", "2.00x"],
    ]


def test_a_wrong_result_is_no_improvement_and_a_run_counts_once(page):
    page.click("[data-table='broken'] a")
    page.wait_for_selector("[data-table='history']")
    assert [row[1] for row in rows(page, "history")] == ["2.00 ms", "1.00 ms", "wrong"]
    drawn = page.evaluate("Object.values(Chart.instances)[0].data.datasets.map(x => x.data)")
    assert drawn[0] == [2e-3, 1e-3, None]
    assert [x is not None for x in drawn[1]] == [False, False, True]


def test_changes_since_a_chosen_run(page):
    show(page, view="changes").select_option("#since", "commit1, 2026-01-01 00:00")
    assert rows(page, "changed")[1][1:5] == ["faster", "0.25x", "4.00 ms", "1.00 ms"]
    assert len(rows(page, "runs")) == 3


def test_targets_are_judged_only_where_they_were_set_and_timed(page):
    def verdicts(hardware, find):
        return [
            x[2:4]
            for x in rows(show(page, view="targets", hardware=hardware, find=find), "targets")
        ]

    assert verdicts(H100, "boxes/ssd300:") == [["missed", "30.00x"]]
    assert verdicts(A100, "boxes/ssd300:") == [
        ["not measured", "not an H100; this card gives 300.00x"]
    ]
    assert "set for an H100" in page.inner_text(".notice")
    assert verdicts(H100, "boxes/retinanet-lists") == [["not measured", ""]]
    assert verdicts(CPU, "") == []
    assert "says nothing of them" in page.inner_text(".notice")


def test_the_host_yardstick_is_no_rival(page):
    assert cards(show(page, hardware=CPU))["Speed-up, geometric mean"] == ["2.00x", "1 ahead"]
    assert rows(show(page, hardware=CPU, view="workloads"), "host")[0][2:] == ["torch.add", "3.00x"]


@pytest.mark.parametrize("view", VIEWS)
def test_filters_reach_every_view(page, view):
    other = "op/case" if view == "curves" else "assign_boxes/"
    assert other in show(page, view=view).text_content("main")
    for name, value in (("family", "elementwise"), ("dtype", "float64"), ("find", "no such")):
        assert other not in show(page, view=view, **{name: value}).text_content("main")


def test_tables_sort_by_value_and_the_address_brings_a_view_back(page):
    show(page, view="workloads").select_option("#family", "boxes")
    for _ in range(2):
        page.click("[data-table='workloads'] th >> text=tkernels")
    expected = ["1.00 s", "1.00 ms", "500 µs", "wrong"]
    assert [row[2] for row in rows(page, "workloads")] == expected
    page.reload()
    assert [row[2] for row in rows(page, "workloads")] == expected
    assert page.input_value("#family") == "boxes"


def test_a_curves_values_can_be_read(page):
    box = show(page, view="curves").locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + box["height"] / 2)
    lines = "Object.values(Chart.instances)[0].tooltip.body?.flatMap(x => x.lines)"
    assert page.wait_for_function(lines).json_value()[:2] == ["tkernels: 10 GB/s", "torch: 5 GB/s"]
    assert rows(page, "op/case:bfloat16")[1] == ["10", "10 GB/s", "5 GB/s"]


def test_by_keyboard_alone(page):
    def press_on(text):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == text:
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {text}")

    press_on("Workloads")
    page.wait_for_selector("[data-table='workloads']")
    press_on("Speed-up")
    assert page.evaluate("document.activeElement.textContent") == "Speed-up"
    press_on("op/hopeless:float32")
    page.wait_for_selector("[data-table='contenders']")
    assert [row[0] for row in rows(page, "contenders")] == [OURS, "torch"]


@pytest.mark.parametrize("view", [*VIEWS, "workload"])
def test_on_a_phone_only_tables_scroll_sideways(page, view):
    page.set_viewport_size({"width": 360, "height": 740})
    show(page, view=view, key="assign_boxes/rpn:float32")
    page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("view", [*VIEWS, "workload"])
def test_labels_stay_text(page, view):
    show(page, view=view, hardware=MARKUP, dtype=MARKUP, key=f"{MARKUP}:{MARKUP}", sort="a~length~")
    assert view in ("curves", "targets", "counts") or MARKUP in page.text_content("main")
    assert page.evaluate("window.ran") is None


def test_the_published_runs_open_folded_on_hardware_that_has_results(browser, tmp_path):
    with opened(browser, tmp_path) as page:
        assert rows(page, "behind")
        for view in VIEWS:
            assert show(page, view=view).locator("tbody tr:visible").count() < 60


def test_going_back_returns_to_the_same_place(page):
    page.set_viewport_size({"width": 800, "height": 300})
    link = show(page, view="workloads").locator("[data-table='workloads'] a").last
    link.scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    link.click()
    page.wait_for_selector("[data-table='contenders']")
    page.go_back()
    page.wait_for_selector("[data-table='workloads']")
    assert page.evaluate("scrollY") == top > 0


def test_only_the_latest_recording_is_added_up(browser, tmp_path):
    def recording(name, calls, day):
        found = dataclasses.replace(measurement(name=name, family="script"), calls=calls)
        return saved(tmp_path / f"{day}.json", run(found, day=day))

    with opened(browser, tmp_path, recording("a/old", 500, 1), recording("b/new", 7, 2)) as page:
        total = ["2.00x", "7 ms, where the best rivals take 14 ms"]
        assert cards(page)["Your script's calls, wall time"] == total
        assert rows(show(page, view="workloads"), "script")[-1][:3] == ["all", "7", "7.00 ms"]
