"""YOLO's `predict`, `val` and `train`, beside the stock ones."""

import copy
import csv
import itertools
import logging
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageDraw

import tkernels
from tests.compat import habits, yolos
from tests.support import NAN, assert_equal, boxes
from tkernels.compat.ultralytics import accelerate, inference, restore, suppression

ultralytics, as_on_a_gpu = yolos.ultralytics, yolos.as_on_a_gpu
pytestmark = pytest.mark.usefixtures("ultralytics")

LOGGER = "tkernels.compat.ultralytics"


def raw(images=3, anchors=150, classes=4, more=0):
    """`[images, numbers, anchors]`, with boxes in clusters. The second image has no detection.

    Boxes are in whole pixels, which stock NMS moves apart by class without rounding.
    """
    near = torch.randint(12, (images, anchors))
    sides = habits.centred(boxes(12) + torch.tensor([0, 0, 20, 20]))[near].round()
    sides += torch.randint(-4, 5, sides.shape)
    scores = torch.rand(images, anchors, classes) ** 3
    scores[1:2] = 0
    return torch.cat([sides, scores, torch.rand(images, anchors, more)], 2).mT.contiguous()


def both(ultralytics):
    stock = ultralytics.utils.nms.non_max_suppression
    return lambda *args, **kwargs: suppression.non_max_suppression(stock, *args, **kwargs), stock


@pytest.mark.parametrize(
    ("more", "options"),
    [
        (0, {}),
        (0, {"multi_label": True, "conf_thres": 0.01, "max_det": 40}),
        (0, {"agnostic": True, "classes": [1, 3], "max_nms": 30}),
        (3, {"multi_label": True, "classes": 2, "max_nms": 60, "nc": 4}),
        (1, {"rotated": True, "nc": 4, "agnostic": True}),
        (1, {"rotated": True, "nc": 4, "multi_label": True, "max_det": 50}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_nms_keeps_what_the_stock_one_does(backend, ultralytics, monkeypatch, more, options):
    monkeypatch.setattr(suppression, "MOST_PAIRS", 50_000)
    given = raw(more=more)
    given[0, 4:8, :3] = NAN
    given[2, 2, ::9] *= -1
    (ours, at), (stock, anchors) = (
        backend(each, given, return_idxs=True, **options) for each in both(ultralytics)
    )
    assert 3 < len(stock[0]) < 150
    assert_equal(ours, stock)
    assert [x.tolist() for x in at] == [x.flatten().tolist() for x in anchors]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.usefixtures("as_on_a_gpu")
def test_tied_scores_in_half_precision(ultralytics, multi_label):
    given = raw().half()
    given[:, 4:] = (given[:, 4:] * 8).round() / 8
    assert_equal(*(each((given, {}), multi_label=multi_label) for each in both(ultralytics)))


@pytest.mark.parametrize("options", [{}, {"classes": [0, 2], "max_det": 5}, {"conf_thres": 1.0}])
@pytest.mark.usefixtures("as_on_a_gpu")
def test_the_detections_of_an_end_to_end_head_are_filtered(ultralytics, options):
    given = torch.rand(3, 40, 7).half()
    given[..., 5] = torch.randint(4, (3, 40))
    found = (each(given, end2end=True, return_idxs=True, **options) for each in both(ultralytics))
    assert_equal(*found)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_nothing_to_suppress_and_a_bad_threshold(ultralytics):
    for rotated in (False, True):
        found = (x(raw(more=1), 1.0, nc=4, rotated=rotated) for x in both(ultralytics))
        assert_equal(*found)
    with pytest.raises(AssertionError, match="IoU"):
        both(ultralytics)[0](raw(), 0.5, 1.5)


def runner(ultralytics, tmp_path, kind="detect.DetectionValidator", cls=None, **args):
    """A stock validator that is ready for batches, and notes their statistics."""
    task, name = kind.split(".")
    cls = cls or getattr(getattr(ultralytics.models.yolo, task), name)
    found = cls(save_dir=tmp_path, args={"plots": False, "conf": 0.05, **args})
    vars(found).update(nc=4, seen=0, end2end=False, is_custom_json=False, build_gdict=False)
    found.noted, found.device = [], torch.device("cpu")
    found.metrics = SimpleNamespace(update_stats=found.noted.append)
    return found


def switched(validator):
    inference.switch(validator)
    return validator


@pytest.mark.parametrize("gpu_like", [False, True])
def test_no_image_is_dropped_when_time_runs_out(
    ultralytics, tmp_path, monkeypatch, request, gpu_like
):
    if gpu_like:
        request.getfixturevalue("as_on_a_gpu")
    given, stock = raw(), runner(ultralytics, tmp_path)
    expected, ours = stock.postprocess(given), switched(copy.copy(stock))
    monkeypatch.setattr("time.time", itertools.count(step=10).__next__)
    assert len(stock.postprocess(given)[2]["cls"]) == 0 < len(expected[2]["cls"])
    assert_equal(ours.postprocess(given), expected)


def labelled(given, counts=(9, 2, 0, 14), is_rotated=False):
    """A batch whose objects are some of the predicted boxes."""
    rows = torch.cat([x.T[:count] for x, count in zip(given, counts, strict=True)])
    images, sizes = len(counts), torch.tensor([320.0, 256, 320, 256])
    return {
        "img": torch.empty(images, 0, 256, 320),
        "batch_idx": torch.arange(images).repeat_interleave(torch.tensor(counts)).float(),
        "cls": rows[:, 4:8].argmax(1, keepdim=True).float(),
        "bboxes": torch.cat([(rows[:, :4] + 0.3) / sizes, rows[:, 8 : 8 + is_rotated]], 1),
        "ori_shape": [(256, 320)] * images,
        "ratio_pad": [((1, 1), (0, 0))] * images,
        "im_file": ["image.png"] * images,
    }


def true_positives(validator, given, batch):
    validator.device = given.device
    validator.noted.clear()
    validator.update_metrics(validator.postprocess(given), batch)
    return [torch.from_numpy(each["tp"]) for each in validator.noted]


@pytest.mark.parametrize(
    ("kind", "single_cls"),
    [
        ("detect.DetectionValidator", False),
        ("detect.DetectionValidator", True),
        ("obb.OBBValidator", False),
    ],
)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_validation_finds_the_same_true_positives(
    backend, ultralytics, tmp_path, monkeypatch, kind, single_cls
):
    is_rotated = kind.startswith("obb")
    given = raw(4, 60, more=is_rotated)
    batch = labelled(given, is_rotated=is_rotated)
    batch["cls"] *= not single_cls
    stock = runner(ultralytics, tmp_path, kind, single_cls=single_cls, max_det=30)
    expected, ours = backend(true_positives, stock, given, batch), switched(copy.copy(stock))
    assert expected[3][:, 0].sum() > expected[3][:, -2].sum() > 0
    calls, match = [], tkernels.bipartite_match
    monkeypatch.setattr(
        tkernels, "bipartite_match", lambda *a, **k: calls.append(1) or match(*a, **k)
    )
    if is_rotated:
        monkeypatch.setattr(suppression, "MOST_PAIRS", 2 * 10 * 30 * 14)  # two images
    assert_equal(backend(true_positives, ours, given, batch), expected)
    assert len(calls) == 1 + is_rotated


@pytest.mark.usefixtures("as_on_a_gpu")
def test_validation_without_objects_or_without_detections(ultralytics, tmp_path):
    given, stock = raw(4), runner(ultralytics, tmp_path)
    pair = switched(copy.copy(stock)), stock
    for scene in ((given, labelled(given, (0,) * 4)), (given * 0, labelled(given))):
        assert_equal(*(true_positives(each, *scene) for each in pair))


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        ("utils.nms", "non_max_suppression", lambda f: lambda *a, **k: f(*a, **k | {"max_det": 3})),
        ("utils.nms", "xywh2xyxy", lambda stock: lambda boxes: stock(boxes) + 4),
        ("torchvision", "nms", lambda stock: lambda *args: stock(*args)[::2]),
        ("models.yolo.detect.val", "box_iou", lambda stock: lambda *args: stock(*args) ** 2),
        ("validator", "match_predictions", lambda stock: lambda *args: ~stock(*args)),
        ("validator", "_prepare_pred", lambda f: lambda x: x["bboxes"].add_(4) is None or f(x)),
    ],
)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_later_patch_is_honoured(ultralytics, tmp_path, monkeypatch, owner, name, change):
    batch, stock = labelled(given := raw(4)), runner(ultralytics, tmp_path)
    pair = switched(copy.copy(stock)), stock
    before = true_positives(pair[0], given, batch)
    if owner == "validator":
        for each in pair:
            setattr(each, name, change(getattr(each, name)))
    else:
        module = (
            torchvision.ops
            if owner == "torchvision"
            else pytest.importorskip(f"ultralytics.{owner}")
        )
        monkeypatch.setattr(module, name, change(getattr(module, name)))
    actual, expected = (true_positives(each, given, batch) for each in pair)
    assert_equal(actual, expected)
    assert not torch.equal(expected[3], before[3])


@pytest.mark.usefixtures("as_on_a_gpu")
def test_an_edit_of_the_source_is_honoured(ultralytics, tmp_path, monkeypatch, caplog):
    val, batch = ultralytics.models.yolo.detect.val, labelled(given := raw(4))
    edit = "boxes, scores, iou_thres)", "boxes, scores, iou_thres / 2)"
    habits.edit_source(monkeypatch, ultralytics.utils.nms, "non_max_suppression", *edit)
    habits.edit_source(monkeypatch, ultralytics.utils.metrics, "box_iou", "1e-7", "99")
    monkeypatch.setattr(val, "box_iou", ultralytics.utils.metrics.box_iou)
    stock = runner(ultralytics, tmp_path)
    assert_equal(*(true_positives(x, given, batch) for x in (switched(copy.copy(stock)), stock)))
    assert caplog.messages == [
        f"{part} is not switched: DetectionValidator gives other results than ours on a trial scene"
        for part in ("NMS", "matching")
    ]


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_users_validator_keeps_its_own_work(ultralytics, tmp_path, monkeypatch, caplog):
    class Fewer(ultralytics.models.yolo.detect.DetectionValidator):
        def postprocess(self, preds):
            return super().postprocess(preds[..., ::2])

        def _process_batch(self, preds, batch):
            return {"tp": ~super()._process_batch(preds, batch)["tp"]}

    batch, stock = labelled(given := raw(4)), runner(ultralytics, tmp_path, cls=Fewer)
    with caplog.at_level(logging.INFO, LOGGER):
        ours = switched(copy.copy(stock))
    calls, nms = [], tkernels.nms
    monkeypatch.setattr(tkernels, "nms", lambda *a, **k: calls.append(a[1].shape) or nms(*a, **k))
    assert_equal(*(true_positives(each, given, batch) for each in (ours, stock)))
    assert calls == [(4, 75 * 4)]
    assert caplog.messages[0].startswith("NMS is switched in Fewer")
    assert caplog.messages[1:] == ["matching is not switched: Fewer has its own _process_batch"]


def test_rt_detr_has_no_nms_but_its_matching_is_switched(ultralytics, tmp_path, caplog):
    validator = runner(ultralytics, tmp_path, cls=ultralytics.models.rtdetr.RTDETRValidator)
    with caplog.at_level(logging.INFO, LOGGER):
        switched(validator)
    assert caplog.messages[0] == "NMS is not switched: RTDETRValidator has its own postprocess"
    assert caplog.messages[1].startswith("matching is switched in RTDETRValidator")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Eight images of up to two rectangles, labelled for each task in a folder of its own."""
    root, draw = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for number in range(8):
        image = Image.new("RGB", (64, 64), "gray")
        lines = {"": [], "seg": [], "obb": [], "pose": []}
        for left in (0, 32)[: (number + 2) % 3]:
            kind, w, h, x, y = map(int, draw.integers([0, 22, 24, 1, 12], [2, 28, 36, 4, 26]))
            ImageDraw.Draw(image).rectangle(
                (left + x, y, left + x + w, y + h), ("red", "blue")[kind]
            )
            x, y, w, h = (left + x) / 64, y / 64, w / 64, h / 64
            box, outline = (x + w / 2, y + h / 2, w, h), (x, y, x + w, y, x + w, y + h, x, y + h)
            for task, numbers in zip(
                lines, (box, outline, outline, box + box[:2] * 17), strict=True
            ):
                lines[task].append(" ".join(map(str, (kind, *numbers))))
        noise = Image.fromarray(draw.integers(256, size=(64, 64, 3), dtype=np.uint8))
        image = Image.blend(image, noise, 0.2)  # so that no two anchors tie
        for task, own in lines.items():
            for folder in ("images", "labels"):
                (root / task / folder).mkdir(parents=True, exist_ok=True)
            image.save(root / task / f"images/{number}.png")
            (root / task / f"labels/{number}.txt").write_text("\n".join(own))
            settings = "train: images\nval: images\nnames: [a, b]\nkpt_shape: [17, 2]"
            (root / task / "data.yaml").write_text(f"path: {root / task}\n{settings}")
    return root


SMALL = {"imgsz": 64, "batch": 4, "device": "cpu", "verbose": False}


HEADS = {
    "": "Detect, [nc]",
    "seg": "Segment, [nc, 4, 8]",
    "obb": "OBB, [nc, 1]",
    "pose": "Pose, [nc, [17, 2]]",
}


def slim(folder, task="", settings="reg_max: 4"):
    """The file of a model with three layers under the task's head."""
    layers = "[[-1, 1, Conv, [16, 9, 8]], [-1, 1, Conv, [16, 3, 2]], [-1, 1, Conv, [16, 3, 2]]]"
    head = f"[[[0, 1, 2], 1, {HEADS[task]}]]"
    path = folder / f"slim-{task}.yaml"
    path.write_text(f"nc: 2\nkpt_shape: [17, 2]\n{settings}\nbackbone: {layers}\nhead: {head}")
    return str(path)


@pytest.mark.parametrize("task", HEADS)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_predict_and_val_of_each_task(ultralytics, shapes, tmp_path, monkeypatch, task):
    def run(model):
        results = model.predict(shapes / task / "images", conf=1e-4, project=tmp_path, **SMALL)
        found = [
            [getattr(x, "data", x) for x in (r.boxes, r.obb, r.masks, r.keypoints)] for r in results
        ]
        options = {"conf": 1e-4, "plots": False, "project": tmp_path, **SMALL}
        return found, model.val(data=shapes / task / "data.yaml", **options).results_dict

    model, calls = ultralytics.YOLO(slim(tmp_path, task)), {}
    with torch.no_grad():
        for _ in range(100):  # sets the statistics of its batch norms, or all anchors would tie
            model.model.train()(torch.rand(2, 3, 64, 64))
    expected, metrics = run(model)
    for module, name in ((suppression, "_suppressed"), (tkernels, "bipartite_match")):
        calls[name] = mock.Mock(wraps=getattr(module, name))
        monkeypatch.setattr(module, name, calls[name])

    def batches():
        """Of four images, which no trial scene has."""
        return [sum(len(x.args[0]) == 4 for x in each.call_args_list) for each in calls.values()]

    actual, our_metrics = run(accelerate(model))
    assert batches() == [4, 2]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert our_metrics == metrics
    assert metrics["metrics/mAP50(B)"] > 0
    run(restore(model))
    assert batches() == [4, 2]


def test_the_callbacks_reach_the_processes_of_several_gpus(ultralytics):
    """`train` pickles them for those, and each process runs them on a model that it builds."""
    callbacks = pickle.loads(pickle.dumps(accelerate(ultralytics.YOLO("yolo11n.yaml")).callbacks))
    stock = yolos.detector("yolo11n")
    trainer = SimpleNamespace(model=torch.nn.DataParallel(copy.copy(stock)), ema=None)
    for callback in callbacks["on_train_start"]:
        callback(trainer)
    assert type(trainer.model.module.init_criterion()) is not type(stock.init_criterion())


def trained(model, shapes, folder, **schedule):
    """Each epoch's losses and metrics. Only the last epoch is validated."""
    plain = {
        "optimizer": "SGD",
        "nbs": 4,
        "warmup_epochs": 0,
        "mosaic": 0,
        "scale": 0,
        "val": False,
    }
    quick = {"workers": 0, "amp": False, "deterministic": False, "plots": False, "save": False}
    model.train(data=shapes / "data.yaml", project=folder, **plain, **quick, **schedule, **SMALL)
    assert b"tkernels" not in model.trainer.last.read_bytes()
    with (model.trainer.save_dir / "results.csv").open() as file:
        return [{k: float(v) for k, v in x.items() if k != "time"} for x in csv.DictReader(file)]


@pytest.fixture
def second_top_ks(monkeypatch):
    """Of each assignment for a batch of four images, which no trial scene has."""
    noted, assign = [], tkernels.assign_task_aligned

    def noting(*args, **kwargs):
        noted.extend([kwargs["topk2"]] * (len(args[0]) == 4))
        return assign(*args, **kwargs)

    monkeypatch.setattr(tkernels, "assign_task_aligned", noting)
    return noted


@pytest.mark.usefixtures("as_on_a_gpu")
def test_yolo26s_head_learns_with_the_stock_losses_and_map(
    ultralytics, shapes, tmp_path, second_top_ks
):
    path = slim(tmp_path, settings="reg_max: 1\nend2end: true")
    models = accelerate(ultralytics.YOLO(path)), ultralytics.YOLO(path)
    actual, expected = (trained(x, shapes, tmp_path, epochs=20, lr0=0.005) for x in models)
    assert second_top_ks == [None, 1] * 40
    assert actual == [pytest.approx(each, rel=1e-3) for each in expected]
    assert expected[-1]["metrics/mAP50(B)"] > 0.1


@pytest.mark.thorough
@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_short_train_and_val_of_yolo26(ultralytics, shapes, tmp_path, second_top_ks):
    """So early, roundings decide how it ranks its boxes. So mAP is compared on the same weights."""
    ours, stock = accelerate(ultralytics.YOLO("yolo26n.yaml")), ultralytics.YOLO("yolo26n.yaml")
    actual, expected = (trained(x, shapes, tmp_path, epochs=2, lr0=1e-4) for x in (ours, stock))
    assert second_top_ks == [None, 1] * 4
    losses = [{k: v for k, v in x.items() if k.endswith("loss")} for x in (*actual, *expected)]
    assert losses[:2] == [pytest.approx(each, rel=1e-3) for each in losses[2:]]
    options = {"data": shapes / "data.yaml", "conf": 1e-6, "plots": False, "project": tmp_path}
    for nms in (True, False):  # the head that needs NMS, and the one that does not
        models = ours, ultralytics.YOLO(ours.trainer.last)
        found, metrics = (x.val(nms=nms, **options, **SMALL).results_dict for x in models)
        assert found == metrics
        assert metrics["metrics/mAP50(B)"] > 0
