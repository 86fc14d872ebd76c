"""The dashboard, opened from disk in headless Chromium."""

import contextlib
import dataclasses
import json
import re
import shutil
from urllib.parse import urlencode

import pytest

from perf import workloads
from perf.commands import main
from perf.report import pages
from perf.results import OURS, Timing
from tests.perf.samples import measurement, noisy, run, saved, timing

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
def opened(browser, folder, *files):
    """The page, on which nothing may fail and which may ask for nothing but itself."""
    path, page, problems = folder / "dashboard.html", browser.new_page(), []
    assert main(["dashboard", *map(str, files), "--out", str(path)]) == 0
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
    assert found["Wrong or failed"][0] == "1"
    assert found["Got worse"] == ["2", "1 broken, 1 slower, 1 same"]
    assert rows(page, "behind") == [["op/hopeless:float32", "0.00300x", "torch"]]
    assert rows(page, "changed") == [
        ["assign_boxes/rpn:float32", "broken", "commit3", "-"],
        ["assign_boxes/ssd300:float32", "slower", "commit3", "2.00x"],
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
    assert rows(page, "improved")[0][1:5] == ["faster", "0.25x", "4.00 ms", "1.00 ms"]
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
    assert verdicts(CPU, "boxes/ssd300:") == [["not measured", ""]]
    assert "says nothing of them" in page.inner_text(".notice")


def test_the_host_yardstick_is_no_rival(page):
    assert cards(show(page, hardware=CPU))["Speed-up, geometric mean"] == ["2.00x", "1 ahead"]
    assert rows(show(page, hardware=CPU, view="workloads"), "host")[0][2:] == ["torch.add", "3.00x"]


@pytest.mark.parametrize("view", VIEWS)
def test_filters_reach_every_view(page, view):
    other = "op/case" if view == "curves" else "assign_boxes"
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
    assert rows(page, "op/case:bfloat16")[1] == ["10", "10.0 GB/s", "5.00 GB/s"]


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


@pytest.mark.parametrize("width", [320, 390])
@pytest.mark.parametrize("view", [*VIEWS, "workload"])
def test_on_a_phone_every_column_fits_beside_the_pinned_one(page, view, width):
    page.set_viewport_size({"width": width, "height": 740})
    show(page, view=view, key="assign_boxes/rpn:float32")
    page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
    covered = """regions => regions.flatMap(region => {
        const [pinned, ...others] = region.querySelectorAll("th");
        const room = region.clientWidth - pinned.offsetWidth + 1;
        return others.filter(x => x.offsetWidth > room).map(x => x.textContent);
    })"""
    assert page.locator(".scroll").evaluate_all(covered) == []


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


def series(name, *seconds):
    """A workload in successive runs. A text in place of its seconds is its status."""
    return [
        measurement(
            timing(OURS, 1e-3, status=each, first_call=0.777, peak_bytes=777)
            if isinstance(each, str)
            else timing(OURS, each),
            timing("slow", 9.0),
            timing("fast", 3.0),
            name=f"op/{name}",
        )
        for each in seconds
    ]


def troubled_history():
    """Four commits on an H100."""
    interrupted = [1.0] * 8 + [1.4] * 4 + [4.0] * 8
    by_workload = [
        series("standing", 1, 1, 1.4, 1.4),
        series("twice", 1, 1.4, 2, 2),
        series("partly-undone", 1, 2, 2, 1.4),
        series("undone", 1, 1.4, 1, 1),
        series("relapsed", 1, 1.4, 1, 1.4),
        series("still-wrong", 1, "wrong", "wrong", "wrong"),
        series("lacking", 1, 1, "wrong", "missing"),
        series("fixed", 1, 1, "wrong", 1),
        [
            measurement(Timing(OURS, device=samples), name="op/interrupted")
            for samples in [interrupted] * 3 + [[2.0] * 20]
        ],
    ]
    runs = [
        run(*step, commit=f"commit{day}", day=day)
        for day, step in enumerate(zip(*by_workload, strict=True), 1)
    ]
    close = [
        measurement(timing(OURS, 1), timing("torch", ratio), name=f"close/{name}", family="graphs")
        for name, ratio in (("a", 1.003), ("b", 1.001), ("c", 1.002))
    ]
    wild = measurement(noisy(OURS, 1), timing("torch", 500), name="op/wild")
    curves = [
        measurement(
            timing(OURS, 1e-6, status="wrong" if size == 10 and name == "nms/one-image" else "ok"),
            *(timing(rival, 2e-6) for rival in rivals),
            name=name,
            size=size,
            family="scatter",
        )
        for name, rivals in (("nms/one-image", "ab"), ("scatter/gcn-edges", "cba"))
        for size in (1, 10, 100, 1000, 10**4, 10**5, 10**6)
    ]
    runs[-1].measurements += [*close, wild, *curves]
    return runs


@pytest.fixture(scope="module")
def _troubled(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubled")
    for number, each in enumerate(troubled_history()):
        saved(folder / f"{number}.json", each)
    with opened(browser, folder, folder) as page:
        yield page


@pytest.fixture
def troubled(_troubled):
    _troubled.set_viewport_size({"width": 1280, "height": 800})
    return show(_troubled)


def by_name(page, table):
    return {row[0].partition("/")[2].partition(":")[0]: row[1:] for row in rows(page, table)}


def test_whole_targets_are_counted_and_listed_as_in_the_docs(page):
    text = pages.performance(history(), workloads.declared()).partition("## Speed targets")[2]
    lines = text.partition("</details>")[0].replace("`", "").splitlines()
    in_docs = [[x.strip() for x in line.split("|")[1:-1]] for line in lines if line[:2] == "| "]
    in_docs = [row for row in in_docs if row[0] != "Workloads"]
    met = sum(row[2] == "met" for row in in_docs)
    assert f"{met} of {len(in_docs)} are known to be met" in text
    assert met > 0
    assert cards(page)["Targets met"][0] == f"{met} of {len(in_docs)}"
    assert sorted(rows(show(page, view="targets"), "targets")) == sorted(in_docs)
    on_cpu = cards(show(page, hardware=CPU))["Targets met"]
    assert on_cpu == [f"0 of {len(in_docs)}", f"{len(in_docs)} not measured"]


def test_a_regression_stands_until_it_is_undone_and_names_its_commit(troubled):
    found = by_name(show(troubled, view="changes"), "changed")
    assert {name: row[:3] for name, row in found.items() if name != "interrupted"} == {
        "standing": ["slower", "commit3", "1.40x"],
        "twice": ["slower", "commit2, worse at commit3", "2.00x"],
        "partly-undone": ["slower", "commit2", "1.40x"],
        "relapsed": ["slower", "commit4", "1.40x"],
        "still-wrong": ["broken", "commit2", "-"],
        "lacking": ["broken", "commit3", "-"],
    }
    assert {name: row[0] for name, row in by_name(troubled, "improved").items()} == {
        "fixed": "fixed"
    }
    assert by_name(troubled, "unchanged")["undone"][0] == "same"
    troubled.select_option("#since", "commit1, 2026-01-01 00:00")
    assert by_name(troubled, "changed")["standing"][:2] == ["slower", "commit3"]
    assert by_name(show(troubled, find="standing"), "changed")["standing"][1] == "commit3"


def test_a_ratio_is_that_of_the_times_beside_it(troubled):
    """The median of all the earlier rounds is 1.4 s, and that of the uninterrupted ones is 1 s."""
    show(troubled, view="changes", find="interrupted")
    (row,) = rows(troubled, "changed")
    assert row[3:6] == ["2.00x", "1.00 s", "2.00 s"]


def test_a_wrong_result_stays_wrong_and_has_no_figures(troubled):
    assert {*by_name(troubled, "broken")} == {"still-wrong", "lacking", "one-image@10"}
    found = by_name(show(troubled, view="workloads", find="op/"), "workloads")
    assert found["lacking"] == ["-", "wrong", "-", "-", "-", "fast", "3.00 s"]
    show(troubled, view="workload", key="op/lacking:float32")
    assert {*rows(troubled, "contenders")[0][1:-1]} == {"-"}
    assert [row[1] for row in rows(troubled, "history")][2:] == ["wrong", "missing"]


def test_noise_is_no_speedup(troubled):
    assert cards(show(troubled, find="wild"))["Speed-up, geometric mean"] == ["-", "1 too noisy"]
    found = by_name(show(troubled, view="workloads", find="wild"), "workloads")
    assert found["wild"][:3] == ["too noisy", "1.00 s (noisy)", "1,489%"]


def charts(page):
    return page.evaluate("""Object.values(Chart.instances).map(chart => ({
        unit: chart.options.scales.x.title.text,
        lines: Object.fromEntries(chart.data.datasets.map((x, i) => [x.label, {
            colour: x.borderColor,
            drawn: chart.getDatasetMeta(i).data.map(point => !point.skip),
            pieces: chart.getDatasetMeta(i).dataset.segments.length,
        }])),
    }))""")


def test_a_curve_is_not_drawn_through_a_wrong_result(troubled):
    lines = charts(show(troubled, view="curves"))[0]["lines"]
    assert (lines[OURS]["drawn"][:3], lines[OURS]["pieces"]) == ([True, False, True], 2)
    assert lines["wrong or failed"]["drawn"][:3] == [False, True, False]
    assert rows(troubled, "nms/one-image:float32")[1][:2] == ["10", "wrong"]


def test_sizes_have_a_unit_and_a_rival_keeps_its_colour(troubled):
    first, second = charts(show(troubled, view="curves"))
    assert (first["unit"], second["unit"]) == ("boxes", "rows")
    assert [first["lines"][x]["colour"] for x in "ab"] == [
        second["lines"][x]["colour"] for x in "ab"
    ]
    assert len({second["lines"][x]["colour"] for x in (OURS, *"abc")}) == 4
    (alone,) = charts(show(troubled, view="curves", find="gcn"))
    assert alone == second


def test_figures_that_round_alike_sort_by_their_values(troubled):
    show(troubled, view="workloads", find="close").click("th >> text=Speed-up")
    found = by_name(troubled, "workloads")
    assert [(name, row[0]) for name, row in found.items()] == [(x, "1.00x") for x in "bca"]


def test_every_column_of_figures_has_values_to_sort_by(page):
    def cells(data):
        if isinstance(data, list) and [*map(type, data[:2])] == [str, str] and len(data) == 3:
            yield data
        elif isinstance(data, list | dict):
            for each in data.values() if isinstance(data, dict) else data:
                yield from cells(each)

    figure = re.compile(r"[≤≥ ]*\d[\d,.]* ?\S{0,4}")
    found = [*cells(json.loads(page.text_content("#data")))]
    unsortable = {name for name, text, value in found if figure.fullmatch(text) and value is None}
    assert unsortable == {"Measured"}  # a target's evidence, in whatever terms the target has


@pytest.mark.parametrize("size", [(1280, 400), (360, 600)])
def test_the_first_sort_keeps_the_headings_in_view_and_in_focus(troubled, size):
    troubled.set_viewport_size({"width": size[0], "height": size[1]})
    show(troubled, view="workloads", open="workloads.boxes~workloads.graphs~workloads.scatter")
    troubled.locator("th >> text=Its time").last.click()
    assert troubled.locator("[data-table='workloads']").count() == 1
    heading = troubled.locator("th[aria-sort='ascending'] button")
    sync_api.expect(heading).to_be_focused()
    sync_api.expect(heading).to_be_in_viewport(ratio=0.9)
    assert heading.text_content() == "Its time"
