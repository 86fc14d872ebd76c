"""Ultralytics is an optional oracle here. Only its results are used."""

import copy
import functools
import operator
import pickle

import pytest
import torch
from PIL import Image

import tkernels
from perf.workloads import detection
from tests.compat import habits
from tests.support import INF, NAN, assert_equal, boxes, dtypes
from tkernels.compat.ultralytics import accelerate, restore


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("yolo")))
        yield pytest.importorskip("ultralytics")
    torch.set_num_threads(1)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The CPU otherwise leaves the box loss to Ultralytics."""
    monkeypatch.setattr("tkernels.compat.ultralytics.criterion.takes_cpu_path", lambda x: False)


def build(ultralytics, name="yolo11n"):
    model = ultralytics.YOLO(f"{name}.yaml").model
    model.args = ultralytics.cfg.get_cfg()
    return model


@pytest.fixture(scope="module")
def plain(ultralytics):
    torch.manual_seed(0)
    return build(ultralytics).train()


def batch(counts=(5, 0, 12)):
    low, high = boxes(sum(counts), scale=0.5).chunk(2, 1)
    return {
        "img": torch.rand(len(counts), 3, 128, 160),
        "batch_idx": torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).float(),
        "cls": torch.randint(80, (sum(counts), 1)).float(),
        "bboxes": torch.cat([(low + high) / 2, high - low], 1),
    }


def step(model, inputs):
    loss, _ = model.to(inputs["img"].device)(inputs)
    head = [each for each in model.model[-1].parameters() if each.requires_grad]
    return loss, *torch.autograd.grad(loss.sum(), head, materialize_grads=True)


@pytest.mark.parametrize("counts", [(5, 0, 12), (0, 0)])
@pytest.mark.may_launch_nothing
def test_losses_and_gradients_are_the_same(backend, plain, counts):
    inputs, models = batch(counts), (accelerate(copy.deepcopy(plain)), copy.deepcopy(plain))
    actual, expected = (backend(step, model, inputs) for model in models)
    if any(counts):
        assert expected[0].min() > 0
        assert backend.name == "reference" or "pick_kernel" in [x.name for x in backend.launches]
    assert_close(actual, expected)


def test_the_assigner_on_the_benchmarks_scene(ultralytics):
    gt, labels, points, guesses, scores, real = detection.task_aligned("", 320, (3, 40)).build(
        "cpu"
    )
    stock = ultralytics.utils.tal.TaskAlignedAssigner(10, 80, 0.5, 6.0, [8, 16, 32])
    padded = labels[..., None].float(), gt * real[..., None], real[..., None].float()
    _, _, targets, _, rows = stock(scores, guesses, points, *padded)
    ours = tkernels.assign_task_aligned(
        gt, labels, points, guesses, scores, min_side=16, gt_mask=real
    )
    torch.testing.assert_close(ours.scores, targets.sum(-1))
    assert_equal(ours.indices[ours.scores > 0], rows[ours.scores > 0])
    assert (ours.scores > 0).sum() > 200


@pytest.mark.usefixtures("as_on_a_gpu")
def test_what_the_background_predicts_is_never_used(plain):
    points, fg = torch.full((2, 2), 4.0), torch.tensor([[True, False]])
    true, logits = torch.tensor([[[1.0, 2, 8, 9]] * 2]), torch.randn(1, 2, 64)
    guesses = true + 0.5
    guesses[0, 1], logits[0, 1] = NAN, INF
    given = logits, guesses, points, true, fg[..., None] * 0.5, 1, fg, None, None
    ours = accelerate(copy.deepcopy(plain)).init_criterion().bbox_loss(*given)
    torch.testing.assert_close(ours, plain.init_criterion().bbox_loss(*given))


def test_copies_stay_accelerated_and_restore_undoes_it(plain):
    fast, inputs = accelerate(accelerate(copy.deepcopy(plain))), batch()
    before_first_step = copy.deepcopy(fast)
    expected = step(fast, inputs)
    for twin in (before_first_step, pickle.loads(pickle.dumps(fast))):
        assert_equal(step(twin, inputs), expected)
        assert type(twin.criterion.assigner) is type(fast.criterion.assigner)
        assert twin.state_dict().keys() == plain.state_dict().keys()
        assert b"tkernels" in pickle.dumps(twin.criterion)
        assert b"tkernels" not in pickle.dumps(restore(twin))


@pytest.mark.parametrize(
    ("name", "loss"),
    [("yolo26n", "E2ELoss"), ("yolov8n-obb", "v8OBBLoss"), ("yolov8n-seg", "v8SegmentationLoss")],
)
def test_a_variant_with_another_rule_is_refused_and_left_alone(ultralytics, name, loss):
    model = ultralytics.YOLO(f"{name}.yaml")
    with pytest.raises(TypeError, match=f"must use v8DetectionLoss.* got {loss}"):
        accelerate(model)
    assert b"tkernels" not in pickle.dumps((model.model, model.callbacks))


def test_what_is_no_yolo_detector_is_refused(ultralytics, tmp_path):
    with pytest.raises(TypeError, match="must be an Ultralytics detection model, got Linear"):
        accelerate(torch.nn.Linear(1, 1))
    layers = (
        "backbone: [[-1, 1, Conv, [8, 3, 8]]]\nhead: [[[0], 1, RTDETRDecoder, [2, 32, 4, 1, 2, 1]]]"
    )
    (tmp_path / "rtdetr-small.yaml").write_text(f"nc: 2\n{layers}")
    with pytest.raises(TypeError, match="must use v8DetectionLoss, got that of RT-DETR"):
        accelerate(ultralytics.RTDETR(str(tmp_path / "rtdetr-small.yaml")))


def predictions(images, dtype=torch.float32, spread=1.0):
    """For images of 128 by 160. Boxes are a few cells wide, so that they overlap the true ones."""
    maps = [torch.empty(images, 0, 128 // n, 160 // n, dtype=dtype) for n in (8, 16, 32)]
    count = sum(x.shape[2] * x.shape[3] for x in maps)
    bins = torch.randn(images, 4, 16, count) - torch.arange(16.0)[:, None]
    scores = torch.randn(images, 80, count) * spread
    return {"boxes": bins.flatten(1, 2).to(dtype), "scores": scores.to(dtype), "feats": maps}


def loss_and_gradients(criterion, given, inputs):
    leaves = {name: given[name].clone().requires_grad_() for name in ("boxes", "scores")}
    criterion.device = device = leaves["boxes"].device
    criterion.proj, criterion.stride = criterion.proj.to(device), criterion.stride.to(device)
    loss, _ = criterion(given | leaves, inputs)
    return loss, *torch.autograd.grad(loss.sum(), [*leaves.values()], materialize_grads=True)


def assert_close(actual, expected, error=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        largest = float(theirs.detach().abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=error * largest)


def criteria(plain):
    """An accelerated one and a stock one."""
    return accelerate(copy.copy(plain)).init_criterion(), plain.init_criterion()


@dtypes([torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.usefixtures("as_on_a_gpu")
def test_what_users_pass(backend, plain, dtype):
    """Half-precision predictions come from autocast, and YOLO then rounds more often than we do."""
    pair, error = criteria(plain), max(1e-4, 4 * torch.finfo(dtype).eps)
    labels = torch.float32, torch.int64, torch.uint8, torch.float64
    for number, (counts, label) in enumerate(zip(habits.PLACES, labels, strict=True)):
        inputs = batch(counts)
        inputs["bboxes"] = habits.centred(habits.awkward_boxes(sum(counts)))
        inputs["cls"] = inputs["cls"].to(label).view((-1, 1) if number % 2 else (-1,))
        given = predictions(len(counts), dtype, spread=(1, 5)[number % 2])
        with torch.autocast(backend.device.type, dtype, enabled=dtype != torch.float32):
            assert_close(*(backend(loss_and_gradients, x, given, inputs) for x in pair), error)


def test_the_cpu_computes_the_box_loss_of_the_foreground_only(plain, monkeypatch):
    pair, given = criteria(plain), (predictions(3), batch())
    monkeypatch.delattr(tkernels, "box_iou_loss")
    assert_close(*(loss_and_gradients(criterion, *given) for criterion in pair))


def as_diou(bbox_iou):
    @functools.wraps(bbox_iou)
    def patched(a, b, **options):
        return bbox_iou(a, b, xywh=False, DIoU=True)

    return patched


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_patched_bbox_iou_stays_the_box_loss(backend, ultralytics, plain, monkeypatch, caplog):
    given = predictions(3), batch()
    before = backend(loss_and_gradients, plain.init_criterion(), *given)
    loss = ultralytics.utils.loss
    monkeypatch.setattr(loss, "bbox_iou", as_diou(loss.bbox_iou))
    actual, expected = (backend(loss_and_gradients, x, *given) for x in criteria(plain))
    assert_close(actual, expected)
    assert expected[0][0] < 0.999 * before[0][0]
    assert caplog.messages == ["bbox_loss is not switched: the loss has its own bbox_iou"]


class Doubled(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.reg_max = loss, loss.reg_max

    def forward(self, *args):
        return 2 * self.loss(*args)


def grown(convert):
    return lambda boxes: convert(boxes) + torch.tensor([-9.0, -9, 9, 9])


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        ("loss", "bbox_iou", as_diou),
        ("tal", "bbox_iou", as_diou),
        ("tal", "xywh2xyxy", grown),
        ("loss", "bbox2dist", lambda stock: lambda *args: stock(*args) / 2),
        ("loss.DFLoss", "__call__", lambda stock: lambda *args: 2 * stock(*args)),
        ("tal.TaskAlignedAssigner", "iou_calculation", lambda stock: lambda *a: stock(*a) ** 2),
        ("assigner", "iou_calculation", lambda stock: lambda *args: stock(*args) ** 2),
        ("assigner", "topk2", lambda stock: 1),
        ("assigner", "eps", lambda stock: 0.1),
        ("assigner", "alpha", lambda stock: 2.0),
        ("bbox_loss", "dfl_loss", Doubled),
    ],
)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_patch_after_accelerate_is_honoured(ultralytics, plain, monkeypatch, owner, name, change):
    pair, given = criteria(plain), (predictions(3), batch())
    before = loss_and_gradients(pair[0], *given)
    if owner in ("assigner", "bbox_loss"):
        parts = [getattr(criterion, owner) for criterion in pair]
    else:
        parts = [operator.attrgetter(owner)(ultralytics.utils)]
    for part in parts:
        monkeypatch.setattr(part, name, change(getattr(part, name)))
    actual, expected = (loss_and_gradients(criterion, *given) for criterion in pair)
    assert_close(actual, expected)
    assert not torch.allclose(expected[0], before[0], rtol=1e-3)


@pytest.mark.parametrize(
    ("module", "cls", "part"),
    [("loss", "BboxLoss", "bbox_loss"), ("tal", "TaskAlignedAssigner", "assigner")],
)
def test_an_edit_of_the_source_is_honoured(
    ultralytics, plain, monkeypatch, caplog, module, cls, part
):
    module = getattr(ultralytics.utils, module)
    habits.edit_source(monkeypatch, module, cls, "CIoU=True", "DIoU=True")
    monkeypatch.setattr(ultralytics.utils.loss, cls, getattr(module, cls))
    given = predictions(3), batch()
    assert_close(*(loss_and_gradients(criterion, *given) for criterion in criteria(plain)))
    assert caplog.messages == [
        f"{part} is not switched: the loss gives other results than ours on a trial scene"
    ]


def test_a_loss_of_which_nothing_can_be_switched_is_refused(ultralytics, plain, monkeypatch):
    for module in (ultralytics.utils.loss, ultralytics.utils.tal):
        monkeypatch.setattr(module, "bbox_iou", as_diou(module.bbox_iou))
    with pytest.raises(TypeError, match="the model's loss has its own bbox_iou"):
        accelerate(model := copy.copy(plain))
    assert type(model) is type(plain)


def test_save_writes_a_stock_checkpoint(ultralytics, tmp_path):
    model = accelerate(ultralytics.YOLO("yolo11n.yaml"))
    detector = model.model
    detector.args = ultralytics.cfg.get_cfg()
    detector.criterion = detector.init_criterion()
    detector.args = vars(detector.args)
    model.save(path := tmp_path / "saved.pt")
    assert b"tkernels" not in path.read_bytes()
    loaded = ultralytics.nn.tasks.torch_safe_load(path, safe_only=True)[0]["model"]
    assert type(loaded) is ultralytics.nn.tasks.DetectionModel is not type(detector)
    assert_equal(loaded.state_dict(), detector.half().state_dict())


@pytest.mark.thorough
def test_train_uses_it_and_saves_a_stock_checkpoint(ultralytics, tmp_path, monkeypatch):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for i in range(2):
        Image.effect_noise((64, 64), 60).convert("RGB").save(tmp_path / f"images/{i}.jpg")
        (tmp_path / f"labels/{i}.txt").write_text("0 0.5 0.5 0.6 0.7")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a]")
    calls, assign = [], tkernels.assign_task_aligned
    monkeypatch.setattr(
        tkernels, "assign_task_aligned", lambda *a, **k: calls.append(a[3].shape) or assign(*a, **k)
    )
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # it would download
    model = accelerate(ultralytics.YOLO("yolo11n.yaml"))
    options = {"imgsz": 64, "batch": 2, "workers": 0, "device": "cpu", "amp": False, "plots": False}
    model.train(
        data=tmp_path / "data.yaml", epochs=1, project=tmp_path, deterministic=False, **options
    )
    assert (2, 84, 4) in calls
    assert b"tkernels" not in (tmp_path / "train/weights/last.pt").read_bytes()
