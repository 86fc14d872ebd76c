import copy
import io
import json
import sys

import pytest
import torch
from torchvision import ops
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList

from tests.ops.matching import serial
from tests.support import assert_equal
from tkernels import cli
from tkernels.cli.commands import demo
from tkernels.cli.demo import scenes, targets
from tkernels.inputs import anchors

COCO = {
    "images": [{"id": 1, "width": 600, "height": 300}, {"id": 2, "width": 9, "height": 9}],
    "categories": [{"id": 5, "name": "café $\\oops$"}],
    "annotations": [
        {"image_id": 1, "category_id": 5, "bbox": [60, 30, 240, 90]},
        {"image_id": 1, "category_id": 5, "bbox": [0, 0, 600, 300], "iscrowd": 1},
        {"image_id": 1, "category_id": 5, "bbox": [7, 7, 0, 4]},
        {"image_id": 1, "category_id": 5, "bbox": []},
    ],
}


def changed(key, **fields):
    document = copy.deepcopy(COCO)
    document[key][0].update(fields)
    return json.dumps(document)


def test_default_boxes_are_torchvisions():
    generator = DefaultBoxGenerator(
        [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        scales=[0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],
        steps=[8, 16, 32, 64, 100, 300],
    )
    maps = [torch.empty(1, 1, n, n) for n in (38, 19, 10, 5, 3, 1)]
    (expected,) = generator(ImageList(torch.empty(1, 3, 300, 300), [(300, 300)]), maps)
    torch.testing.assert_close(anchors.ssd300(), expected, rtol=0, atol=1e-4)


def test_targets_follow_ssds_rule(backend):
    images, boxes = scenes.generate(5).images[2:], anchors.ssd300()[::7]
    images[1].boxes[0] += 1000  # overlaps no anchor
    actual = targets.assign_in_batches(images, backend.put(boxes), 5, size=2)
    for image, labels, rows in zip(images, actual.labels, actual.boxes, strict=True):
        expected, _ = serial.argmax(ops.box_iou(image.boxes, boxes), 0.5, 0.5, "bipartite")
        assert_equal(rows, expected)
        assert labels.tolist() == [image.classes[row] + 1 if row >= 0 else 0 for row in expected]
    assert_equal(actual.positives, actual.labels.flatten().bincount(minlength=6)[1:])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("image_id", [1, "1", 1.0])
def test_files_as_users_save_them(tmp_path, encoding, image_id):
    text = json.dumps(
        json.loads(changed("annotations", image_id=image_id)), indent=1, ensure_ascii=False
    )
    (path := tmp_path / "a.json").write_text(text, encoding, newline="\r\n")
    read = scenes.read_coco(path, 8)
    assert [image.boxes.tolist() for image in read.images] == [[[30, 30, 150, 120]], []]
    assert read.left_out == {"crowd": 1, "zero-size": 2}
    assert read.class_names == ["café $\\oops$"]


@pytest.mark.parametrize("name", [None, ""])
def test_a_class_without_a_name_goes_by_its_id(tmp_path, name):
    (path := tmp_path / "a.json").write_text(changed("categories", name=name))
    assert scenes.read_coco(path, 8).class_names == ["category 5"]


def test_a_terminal_that_knows_only_ascii(tmp_path, monkeypatch):
    (path := tmp_path / "a.json").write_text(json.dumps(COCO))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert cli.main(["demo", str(path)]) == 0
    assert rb"caf\xe9" in sys.stdout.buffer.getvalue()


@pytest.mark.kernel
def test_command_with_a_plot(tmp_path, capsys):
    (path := tmp_path / "a.json").write_text(json.dumps(COCO))
    assert cli.main(["demo", str(path), "--plot", str(tmp_path / "a.png")]) == 0
    out = capsys.readouterr().out
    assert "2 of 2 images (1 empty), 1 boxes" in out
    assert "identical to the reference path" in out
    assert ("interpreter" in out) != torch.cuda.is_available()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.kernel
def test_every_image_goes_through_the_compiled_kernels(data, capsys):
    assert cli.main(["demo", str(data / "coco_boxes.json"), "--compiled"]) == 0
    out = capsys.readouterr().out
    assert "64 of 64 images" in out
    assert "identical to the reference path" in out
    *kernels, total = (
        line.replace(",", "").split() for line in out.split("atomics\n")[1].splitlines()
    )
    assert {"iou_rows_kernel", "bid_kernel"} <= {name for name, *_ in kernels}
    for column in range(1, 7):
        assert 0 < int(total[column]) == sum(int(row[column]) for row in kernels)


def test_no_boxes_at_all(tmp_path, capsys):
    (path := tmp_path / "a.json").write_text(
        json.dumps({"images": COCO["images"][:1], "annotations": []})
    )
    assert cli.main(["demo", str(path), "--plot", str(tmp_path / "a.svg")]) == 0
    assert "0 of 8,732 anchors are positive" in capsys.readouterr().out


@pytest.mark.kernel
def test_a_disagreement_fails_the_command(monkeypatch, capsys):
    extra = iter([1, 0])

    def planted(*args):
        right = targets.assign_in_batches(*args)
        return right._replace(labels=right.labels + next(extra))

    monkeypatch.setattr(demo, "assign_in_batches", planted)
    assert cli.main(["demo", "--images", "1"]) == 1
    assert "disagree on labels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("", "not JSON, or cut short"),
        (json.dumps(COCO)[:-9], "not JSON, or cut short"),
        (b"\x89PNG\r\n\x1a\n\xff", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (json.dumps(COCO["annotations"]), "a list of detections?"),
        ('{"images": [], "annotations": []}', "lists no images"),
        ('{"images": 3, "annotations": []}', "'images' must be a list"),
        (changed("images", width=0), "images[0] must have a positive width"),
        (changed("images", id=2), "images[1] repeats the id 2"),
        (changed("annotations", bbox=None), "annotations[0] has no 'bbox'"),
        (changed("annotations", bbox=[1, 2, 3]), "bbox must be [x, y, width, height]"),
        (changed("annotations", bbox=[1, 2, "3,5", 4]), "must be a finite number, got '3,5'"),
        (changed("annotations", image_id=9), "image '9', which 'images' does not list"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_get_one_line(tmp_path, capsys, content, message):
    path = tmp_path / "a.json"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cli.main(["demo", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"tkernels demo: {path}: ")
    assert message in line


def test_a_huge_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "a.json").open("wb") as file:
        file.truncate(scenes.MAX_FILE_BYTES + 1)
    with pytest.raises(cli.CommandError, match="larger than 1 GiB"):
        scenes.read_coco(path, 1)
