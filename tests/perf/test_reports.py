import csv
import math
import xml.etree.ElementTree as ET

import pytest

from perf import documents, results, workloads
from perf.commands import main, publish
from perf.report import curves, pages, spreadsheet, units
from perf.results import OURS
from tests.perf.samples import measurement, noisy, run, saved, timing


def sweep(rival="torch"):
    return [
        measurement(timing(OURS, 1e-6), timing(rival, 4e-6), size=size, nbytes=1000 * size)
        for size in (100, 1, 10)
    ]


def test_a_curve_shows_rates_and_the_ceiling():
    (curve,) = curves.all_curves([run(*sweep(), measurement(name="op/alone"), ceiling=2e11)])
    (axes,) = curve.figure().axes
    ours, theirs = (container.lines[0] for container in axes.containers)
    assert list(ours.get_xdata()) == [1, 10, 100]
    assert list(ours.get_ydata()) == pytest.approx([1, 10, 100])
    assert list(theirs.get_ydata()) == pytest.approx([0.25, 2.5, 25])
    assert list(axes.lines[-1].get_ydata()) == [200, 200]
    assert [text.get_text() for text in axes.get_legend().texts] == [OURS, "torch", "copy rate"]


def test_a_plotted_curve_has_a_gap_and_a_cross_at_a_wrong_result():
    points = sweep()
    points[2].ours.status = "wrong"
    (curve,) = curves.all_curves([run(*points)])
    (axes,) = curve.figure().axes
    assert [math.isnan(y) for y in axes.containers[0].lines[0].get_ydata()] == [False, True, False]
    assert [[*line.get_xdata()] for line in axes.lines if line.get_marker() == "x"] == [[10]]


def test_every_declared_curve_has_a_unit_and_a_colour_for_each_contender():
    sized = [each for each in workloads.declared() if each.size]
    assert [x.name for x in sized if not workloads.size_unit(x.family, x.name)] == []
    timed = [
        measurement(
            *(timing(each.name, 1) for each in (x.ours, *x.rivals)), name=x.name, size=x.size
        )
        for x in sized
    ]
    for curve in curves.all_curves([run(*timed)]):
        assert len({curve.colours[name] for name in curve.contenders}) == len(curve.contenders)


def test_plots_keep_labels_as_text_and_stay_in_their_folder(tmp_path):
    label = r"_$\nonsense$ <b>"
    path = saved(tmp_path / "run.json", run(*sweep(label), gpu="../GPU"))
    assert main(["plot", path, "--out", str(tmp_path / "plots")]) == 0
    png, svg = sorted((tmp_path / "plots").iterdir())
    assert (png.name, png.read_bytes()[:4]) == ("gpu-op-case-float32.png", b"\x89PNG")
    assert label in ET.parse(svg).getroot().itertext()


def test_nothing_to_plot(tmp_path, capsys):
    assert main(["plot", saved(tmp_path / "run.json", run(measurement()))]) == 2
    assert "no workload timed at two sizes" in capsys.readouterr().err


def test_csv_labels_are_never_formulas(tmp_path):
    found = measurement(timing(OURS, 1e-3), timing("@SUM(A1)", 2e-3), name=' =1+1,"x"')
    spreadsheet.write(run(found), tmp_path / "run.csv")
    ours, theirs = csv.DictReader((tmp_path / "run.csv").open(encoding="utf-8-sig"))
    assert (ours["workload"], theirs["contender"]) == ('\' =1+1,"x"', "'@SUM(A1)")
    assert float(ours["bytes_per_second"]) == pytest.approx(1e6)
    assert float(ours["share_of_ceiling"]) == pytest.approx(0.1)


def test_units():
    assert [units.seconds(x) for x in (2.5e-7, 0.01234, None)] == ["0.250 µs", "12.3 ms", "-"]
    assert [units.size(x) for x in (0, 32e6)] == ["0 B", "32.0 MB"]
    assert [units.times(x) for x in (0.00312, 1.5)] == ["0.00312x", "1.50x"]


def test_publishing_a_gpu_run_judges_its_targets(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "PUBLISHED", tmp_path / "results")
    monkeypatch.setattr(publish, "PAGE", tmp_path / "page.md")
    found = measurement(timing(OURS, 1), timing("torchvision", 60), name="assign_boxes/ssd300")
    assert main(["publish", saved(tmp_path / "run.json", run(found))]) == 0
    page = publish.PAGE.read_text(encoding="utf-8")
    assert "| 50x torchvision | met | 60.00x |" in page
    assert "| 50x torchvision | not measured |" in page
    assert "No GPU has been timed" not in page
    assert results.load_all([publish.PUBLISHED]) == [run(found)]


def test_the_host_cost_is_published_without_a_gpu():
    timings = timing(OURS, 3), timing("torch.add", 1)
    runs = [run(measurement(*timings, name="add/tensors-repeated", family="host"), gpu=None)]
    page = pages.performance(runs, workloads.declared())
    assert "## Host cost" in page
    assert "| torch.add | 3.00x |" in page


def published(*runs):
    return pages.performance(runs, workloads.declared())


def test_the_page_leads_with_what_is_known_and_folds_the_rest():
    found = measurement(timing(OURS, 1), timing("torchvision", 60), name="assign_boxes/ssd300")
    shown, _, folded = published(run(found)).partition("<details>")
    assert shown.partition("\n## ")[2].startswith("Beside other Triton kernels")
    assert "| met | 60.00x |" in shown
    assert "| not measured |" not in shown
    assert "| not measured |" in folded.partition("</details>")[0]


def test_a_host_cost_taken_while_the_machine_was_slow_is_left_out():
    """In this stored run the repeated scatter took 30.7 µs, and its yardstick was as slow."""
    page = published(*results.load_all([results.PUBLISHED / "cpu-20261230-025546.json"]))
    assert "| scatter/sum-repeated | too noisy | torch.add | 8.23x |" in page
    assert "| scatter/sum-new-shape | 15.4 µs | torch.add |" in page


def test_a_noisy_speedup_is_counted_apart():
    wild = measurement(noisy(OURS, 1), timing("torch", 9), name="op/wild")
    assert "| op | 2, 1 too noisy | 2.00x | 2.00x | 2.00x |" in published(run(measurement(), wild))


@pytest.mark.parametrize(
    ("earlier", "commit", "is_published"),
    [
        (timing(OURS, 1.05), "abc1234", True),
        (timing(OURS, 1.3), "abc1234", False),
        (timing(OURS, 1.3), "another", True),
        (noisy(OURS, 1.3), "abc1234", True),
    ],
)
def test_two_runs_of_one_commit_must_agree(earlier, commit, is_published):
    def timed(ours):
        return (
            measurement(ours, timing("torchvision", 80), name="assign_boxes/ssd300"),
            measurement(ours, timing("torch.add", 0.25), name="add/repeated", family="host"),
        )

    page = published(run(*timed(earlier), commit=commit), run(*timed(timing(OURS, 1)), day=2))
    for figure in ("| met | 80.00x |", "| assign_boxes | 1 | 80.00x |", "| 1.00 s |", "| 4.00x |"):
        assert (figure in page) == is_published


def test_two_runs_of_one_commit_are_compared_when_read_from_files(tmp_path):
    for day, seconds in ((1, 1.3), (2, 1)):
        found = measurement(
            timing(OURS, seconds), timing("torchvision", 80), name="assign_boxes/ssd300"
        )
        documents.save(tmp_path / f"{day}.json", run(found, day=day))
    (by_key,) = results.latest(results.load_all([tmp_path])).values()
    ((_, last),) = by_key.values()
    assert last.is_time_noisy()


def test_another_card_meets_no_target_of_an_h100():
    found = measurement(timing(OURS, 1), timing("torchvision", 60), name="assign_boxes/ssd300")
    page = pages.performance([run(found, gpu="Made-up A100")], workloads.declared())
    assert "| 50x torchvision | met |" not in page
    assert "| assign_boxes | 1 | 60.00x |" in page


def test_a_run_counts_once_however_often_it_is_given(tmp_path):
    first, second = measurement(name="a/b"), measurement(name="c/d")
    runs = run(first), run(first, second), run(first, second), run(second)
    for number, each in enumerate(runs):
        saved(tmp_path / f"{number}.json", each)
    assert results.load_all([tmp_path, tmp_path / "1.json"]) == [runs[1], runs[3]]


@pytest.mark.parametrize("command", ["dashboard", "plot"])
def test_an_empty_folder_is_refused(tmp_path, capsys, command):
    assert main([command, str(tmp_path), "--out", str(tmp_path / "out")]) == 2
    assert "holds no results" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_performance_page_is_up_to_date():
    page = pages.performance(results.load_all([results.PUBLISHED]), workloads.declared())
    is_current = publish.PAGE.read_text(encoding="utf-8") == page
    assert is_current, "run `python -m perf publish`"
