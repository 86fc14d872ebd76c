"""Result files, and users' boxes and graphs."""

import json

import pytest
import torch

from perf import PerfError, documents
from perf.commands import main
from perf.results import Run
from perf.timing import contest
from perf.workloads import files
from tests.datasets import REAL
from tests.perf.samples import BriefBench, measurement, run


@pytest.fixture
def path(tmp_path):
    documents.save(tmp_path / "run.json", run(measurement()))
    return tmp_path / "run.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_come_back_as_saved(path, encoding):
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert documents.load(path, Run) == run(measurement())


def test_fields_of_a_later_release_survive_a_rewrite(path):
    document = json.loads(path.read_text()) | {'a "note"': 1}
    document["measurements"][0]["timings"][0]["joules"] = [2]
    path.write_text(json.dumps(document))
    documents.save(path, documents.load(path, Run))
    assert json.loads(path.read_text()) == document


def test_every_truncation_is_refused(path):
    text = path.read_text().rstrip()
    for length in range(0, len(text), 97):
        path.write_text(text[:length])
        with pytest.raises(PerfError, match=r"run\.json is truncated or is not JSON"):
            documents.load(path, Run)


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (["format"], "pytest-benchmark", "is not a file of tkernels benchmark results"),
        (["version"], 2, "has format version 2, and this release reads up to 1"),
        (["environment"], {}, "environment: missing 8 required fields"),
        (["environment", "date"], "yesterday", "environment: Invalid isoformat"),
        (["measurements", 0, "timings"], [], "must start with that of tkernels"),
        (["measurements", 0, "timings", 1, "wall", 2], "1", r"timings\[1\].wall\[2\] cannot be"),
        (["measurements", 0, "timings", 0, "wall", 0], float("nan"), "cannot be nan"),
        (["measurements", 0, "timings", 0, "wall", 0], -1, "cannot be -1"),
        (["measurements", 0, "timings", 0, "wall", 0], 0, "cannot take no time"),
    ],
)
def test_a_foreign_or_damaged_file_is_refused(path, where, value, message):
    document = parent = json.loads(path.read_text())
    for step in where[:-1]:
        parent = parent[step]
    parent[where[-1]] = value
    path.write_text(json.dumps(document))
    with pytest.raises(PerfError, match=message):
        documents.load(path, Run)


def written(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "1,-1,1,2,3,4,0.9\n2,-1,0,0,1,1,0.9\n2,-1,5,5,0,1,0.9\n"),
        ("a.txt", "\ufeff# frames\r\n1; -1; 1; 2; 3; 4\r\n\r\n2;-1;0;0;1;1\r\n"),
        ("a.csv", "frame,id,x,y,w,h,label\n1,1,1,2,3,4,man; seated\n2,1,0,0,1,1,a\tb\n"),
        ("a.csv", 'frame,x,y,w,h,note\n1,1,2,3,4,"two\nlines"\n2,0,0,1,1,\n'),
        ("a.csv", 'label,frame,x,y,w,h\n"#1, {red}",1,1,2,3,4\nC#,2,0,0,1,1\n'),
        ("a.txt", "# frame id xmin ymin xmax ymax\n1 1  1 2 4 6\n2 1\t0 0 1 1\n"),
        ("a.csv", "Export,,,,\nframe,x,y,w,h\n-,px,px,px,px\n1,1,2,3,4\n,,,,\n2,0,0,1,1,\n"),
        (
            "a.json",
            '[{"image_id": 3, "bbox": []}, {"image_id": 1, "bbox": [1,2,3,4]},'
            ' {"image_id": 2, "bbox": [0,0,1,1]}]',
        ),
        ("a.csv", "frame,id,x,y,w,h\n1,-1,1,2,3,4\n2,-1,0,0,1,1\n"),
        ("a.csv", ",frame,id,x,y,w,h,score\n0,1,7,1,2,3,4,0.9\n1,2,7,0,0,1,1,0.9\n"),
        ("a.csv", "Frame,ID,xmin,ymin,xmax,ymax\n1,1,1,2,4,6\n2,1,0,0,1,1\n"),
        ("a.csv", "bb_top;bb_left;bb_height;bb_width;frame\n2;1;4;3;1\n0;0;1;1;2\n"),
        ("a.JSON", '[{"image_id": 1, "bbox": [1,2,3,4]}, {"image_id": 2, "bbox": [0,0,1,1]}]'),
    ],
)
def test_boxes(tmp_path, name, text):
    images = files.read_boxes(written(tmp_path, name, text))
    assert [image.tolist() for image in images] == [[[1, 2, 4, 6]], [[0, 0, 1, 1]]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "", "holds no boxes"),
        ("a.txt", "1,-1,1,2,3,4\n1,-1,1,2\n", "line 2: expected frame, id"),
        ("a.txt", "1,-1,1,2,nan,4\n", "line 1"),
        ("a.txt", "1;-1;1,5;2,5;3;4\n", "line 1: .* write decimals with a point"),
        ("a.csv", "frame,id,cx,cy,w,h\n1,1,5,5,2,2\n", "the header must name frame, and either x"),
        ("a.txt", "1,-1,1,2,3,4\n2;-1;0;0;1;1\n", "line 2: expected frame, id"),
        ("a.txt", "1,-1,1,2,3,4\n1,-1,1,5,2,3,4\n", "line 2: has 7 fields between commas"),
        ("a.csv", "frame,x,y,w,h,score\n1,2,3,4,5\n", "line 2: has 5 fields .* line 1 has 6"),
        ("a.csv", "frame,x,left,y,w,h\n1,1,1,2,3,4\n", "'x' and 'left' name the same thing"),
        ("a.csv", 'frame,x,y,w,h,l\n1,1,2,3,4,"a\n2,0,0,1,1,b\n', "line 2: .* a stray quote"),
        ("a.json", '{"annotations": [{"image_id": 1, "bbox": [1, 2, 3]}]}', "four finite"),
        ("a.json", "3", "must hold COCO"),
    ],
)
def test_bad_boxes(tmp_path, name, text, message):
    with pytest.raises(PerfError, match=message):
        files.read_boxes(written(tmp_path, name, text))


@pytest.mark.parametrize(
    "text",
    [
        "70 5\n5 9\n",
        'source,target\n"5","70"\n9,5',
        "dst\tsrc\n70\t5\n5\t9\n",
        ",source,target,weight\n0,5,70,0.5\n1,9,5,2\n",
        "node1,node2\n70,5\n5,9\n",
        ",id_1,id_2\n0,70,5\n1,5,9\n",
        "7.000000000000000000e+01 5.000000000000000000e+00\n5.0e+00 9.0e+00\n",
        "70.0,5.0\n5.0,9.0\n",
        "70 5 {}\n5 9 {'weight': 1, 'colour': 'red'}\n",
        "% sym unweighted\n70 5 0.25\n5 9 4  # heavy\n",
        "%%MatrixMarket matrix coordinate pattern general\n70 70 2\n70 5\n5 9\n",
        "%MatrixMarket matrix coordinate real general\n% notes\n70 70 2\n70 5 1.5\n5 9 2\n",
        "# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n5\t70\n9\t5\n",
        "# edges from a paper to another\n70 5\n5 9\n",
        "Source_ID,Target_ID,note\n5,70,a;b\n9,5,\n",
    ],
)
def test_graphs(tmp_path, text):
    index, nodes = files.read_graph(written(tmp_path, "edges", text))
    assert (index.tolist(), nodes) == ([2, 0], 3)


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n3\n",
        "1 2\n3 4.5\n",
        "1 2\na b\n",
        f"1 2\n1 {2**63}",
        "1,2\n#N/A,3\n4,5",
        "1 2\nnan 3",
        "1 2\n1e999999999 3",
    ],
)
def test_bad_graphs(tmp_path, text):
    with pytest.raises(PerfError, match="line 2: expected two integer node ids"):
        files.read_graph(written(tmp_path, "edges", text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3 4 5\n2 3 4 5 1\n", "2 lines of 5 numbers look like an edge_index"),
        ("0,1,1,0\n1,0,0,1\n1,0,0,1\n0,1,1,0\n", "or an adjacency matrix"),
        ("1 2 3\n2 1\n3 1\n", "line 2: has 2 fields between spaces, where line 1 has 3"),
        ("source,node\n1,2\n", "line 1: the header names one end of an edge"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n", "as Matrix Market"),
    ],
)
def test_ambiguous_graphs(tmp_path, text, message):
    with pytest.raises(PerfError, match=message):
        files.read_graph(written(tmp_path, "edges", text))


def test_a_symmetric_matrix_has_each_edge_both_ways(tmp_path):
    text = "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 1\n"
    index, nodes = files.read_graph(written(tmp_path, "edges", text))
    assert (sorted(index.tolist()), nodes) == ([0, 0, 1, 2], 3)


def test_one_image_may_have_two_spellings(tmp_path):
    text = '[{"image_id": 1, "bbox": [1,2,3,4]}, {"image_id": 1.0, "bbox": [0,0,1,1]}]'
    assert [len(image) for image in files.read_boxes(written(tmp_path, "a.json", text))] == [2]


@pytest.mark.parametrize("command", ["run --boxes {}", "run --graph {}", "compare {0} {0}"])
@pytest.mark.parametrize("name", ["huge.json", "huge.txt"])
def test_a_huge_file_is_refused_unread(tmp_path, capsys, command, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(6 * 10**9)
    assert main(command.format(tmp_path / name).split()) == 2
    assert f"{name}: Larger than the limit of 1 GiB" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "dashboard run.json --out run.json",
        "dashboard . --out link",
        "run --device cpu --graph g.csv --csv g.csv",
        "run --device cpu --out run.json --csv link",
    ],
)
def test_no_command_overwrites_its_input(path, monkeypatch, capsys, command):
    monkeypatch.chdir(path.parent)
    graph = written(path.parent, "g.csv", "1,2\n")
    path.with_name("link").symlink_to(path)
    before = path.read_bytes(), graph.read_bytes()
    assert main(command.split()) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert (path.read_bytes(), graph.read_bytes()) == before


def test_generated_files_in_the_layouts_of_the_real_ones(tmp_path):
    images = torch.arange(300) // 10
    xywh = torch.randint(1, 2000, (300, 4)) / 4
    rows = list(zip(images.tolist(), xywh.tolist(), strict=True))
    annotations = [{"image_id": image, "bbox": box, "iscrowd": 0} for image, box in rows]
    coco = json.dumps({"images": [{"id": n} for n in range(31)], "annotations": annotations})
    mot = "".join(f"{n + 1},-1,{','.join(map(str, box))},0.9,-1,-1,-1\n" for n, box in rows)
    expected = torch.cat([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], 1).view(30, 10, 4)
    for name, text in (("coco.json", coco), ("det.txt", mot)):
        assert torch.equal(torch.stack(files.read_boxes(written(tmp_path, name, text))), expected)

    edges = torch.stack([torch.randint(50, (400,)), torch.arange(400) % 50], 1)
    cites = "".join(f"{a}\t{b}\n" for a, b in (edges * 1000 + 35).tolist())
    index, nodes = files.read_graph(written(tmp_path, "graph.cites", cites))
    assert (index.tolist(), nodes) == (edges[:, 0].tolist(), 50)

    matrix, ssd300, _ = files.on_boxes(tmp_path / "coco.json")
    for each in (matrix, ssd300, *files.on_graph(tmp_path / "graph.cites")):
        found = contest.measure(each, BriefBench(), rounds=1, compiled=False)
        assert {timing.status for timing in found.timings} <= {"ok", "missing", "skipped"}


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the real data in ../shared/data")
def test_real_files():
    for name, count in (("coco_boxes.json", 478), ("mot_eth_bahnhof_det.txt", 6209)):
        assert sum(map(len, files.read_boxes(REAL / name))) == count
    index, nodes = files.read_graph(REAL / "cora.cites")
    assert (len(index), nodes) == (5429, 2708)


@pytest.mark.parametrize("space", ["", " "])
def test_a_quoted_comma_separates_nothing(tmp_path, space):
    with pytest.raises(PerfError, match=r"line 2: .* thousands with no separator"):
        files.read_graph(written(tmp_path, "edges", f'source,target\n35,{space}"1,033"\n'))


@pytest.mark.parametrize("units", ["-,-", "id,id"])
def test_a_row_of_units_leaves_the_header_in_force(tmp_path, units):
    index, _ = files.read_graph(written(tmp_path, "edges", f"source,target\n{units}\n0,1\n2,1\n"))
    assert index.tolist() == [1, 1]
