"""YOLO's loss, beside the stock one."""

import copy
import functools
import logging
import operator
import pickle

import pytest
import torch

import tkernels
from perf.workloads import detection
from tests.compat import habits, yolos
from tests.compat.yolos import assert_close, batch, loss_and_gradients, predictions
from tests.support import INF, NAN, assert_equal, dtypes
from tkernels.compat.ultralytics import accelerate, restore, targets

ultralytics, as_on_a_gpu = yolos.ultralytics, yolos.as_on_a_gpu
pytestmark = pytest.mark.usefixtures("ultralytics")

LOGGER = "tkernels.compat.ultralytics"
WHOLE = ["yolo11n", "yolo26n", "yolov10n", "yolo11n-obb", "yolo26n-obb"]
WITH_MORE_TERMS = ["yolo11n-seg", "yolo11n-pose", "yolo26n-seg", "yolo26n-pose"]


@pytest.fixture
def plain():
    return yolos.detector("yolo11n")


def criteria(plain):
    """An accelerated one and a stock one."""
    return accelerate(copy.copy(plain)).init_criterion(), plain.init_criterion()


@pytest.mark.parametrize("name", WHOLE + WITH_MORE_TERMS)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_every_term_and_gradient_is_the_stock_models(backend, name):
    pair, given = criteria(yolos.detector(name)), (yolos.outputs(name, 3), batch(name=name))
    actual, expected = (backend(loss_and_gradients, x, *given) for x in pair)
    assert min(expected[:4] if "-" in name else expected[:3]) > 0
    assert_close(actual, expected)
    if backend.name != "reference":
        ran = [x.name for x in backend.launches]
        heads, has_own_assigner = 2 - name.startswith("yolo11"), name in WITH_MORE_TERMS[2:]
        assert ran.count("pick_kernel") == (0 if has_own_assigner else heads)
        assert ran.count("cut_kernel") == (0 if has_own_assigner else heads - 1)
        assert sum("backward" in x for x in ran) == heads


@pytest.mark.parametrize("name", ["yolo26n", "yolo11n-obb", "yolo26n-obb", "yolo11n-seg"])
@pytest.mark.parametrize("counts", [(0, 0), (1, 0)])
@pytest.mark.parametrize("gpu_like", [False, True])
def test_batches_with_few_objects_or_none(name, counts, gpu_like, request):
    if gpu_like:
        request.getfixturevalue("as_on_a_gpu")
    given = yolos.outputs(name, 2), batch(counts, name)
    assert_close(*(loss_and_gradients(x, *given) for x in criteria(yolos.detector(name))))


@pytest.mark.parametrize("name", ["yolo26n", "yolo26n-obb"])
@pytest.mark.usefixtures("as_on_a_gpu")
def test_weights_gains_and_the_schedule_of_the_heads_count(name):
    model = copy.copy(yolos.detector(name))
    model.class_weights, model.args = torch.rand(80), copy.copy(model.args)
    pair, given = criteria(model), (yolos.outputs(name, 3), batch(name=name))
    vars(model.args).update(box=1.0, cls=2.0, dfl=3.0, angle=4.0, epochs=3)
    for criterion in pair:
        criterion.update()
    assert_close(*(loss_and_gradients(x, *given) for x in pair))


@pytest.mark.parametrize("name", ["yolo26n", "yolo11n-obb"])
@pytest.mark.usefixtures("as_on_a_gpu")
def test_under_autocast(name):
    """We compute the box loss in float32, so the stock one is given its arguments in that."""
    pair, inputs = criteria(yolos.detector(name)), batch(name=name)
    given = yolos.outputs(name, 3, torch.float16)
    for head in yolos.heads(pair[1]):
        head.bbox_loss.register_forward_pre_hook(lambda _, x: (x[0].float(), x[1].float(), *x[2:]))
    with torch.autocast("cpu", torch.float16):
        found = [loss_and_gradients(x, given, inputs) for x in pair]
    assert_close(*found, error=4 * torch.finfo(torch.float16).eps)


@pytest.mark.parametrize(
    ("name", "switched", "left"),
    [
        ("yolo11n-seg", "v8SegmentationLoss: assigner, bbox_loss, terms", []),
        ("yolo26n-seg", "E2ELoss: one2many.bbox_loss, one2one.bbox_loss", ["assigner", "terms"]),
    ],
)
def test_the_log_says_what_is_switched(caplog, name, switched, left):
    with caplog.at_level(logging.INFO, LOGGER):
        accelerate(copy.copy(yolos.detector(name))).init_criterion()
    assert f"Switched in {switched}" in caplog.messages
    warned = [x.message.split()[0] for x in caplog.records if x.levelno == logging.WARNING]
    assert warned == [f"{head}.{part}" for head in ("one2many", "one2one") for part in left]


def test_anchors_are_kept_and_targets_padded_once_a_step(monkeypatch):
    ours, _ = criteria(yolos.detector("yolo26n"))
    given, calls, pad = (yolos.outputs("yolo26n", 3), batch()), [], targets._padded
    monkeypatch.setattr(targets, "_padded", lambda *args: calls.append(1) or pad(*args))
    targets._anchors.cache_clear()
    with torch.inference_mode():  # as in validation
        ours(*given)
    loss_and_gradients(ours, *given)
    assert (targets._anchors.cache_info().misses, len(calls)) == (1, 2)


def test_what_a_users_part_edits_in_place_reaches_no_other_head_or_step():
    def editing(module, args):
        _, _, points, _, true_boxes, _ = args
        points += 3
        true_boxes *= 0.9

    pair, given = criteria(yolos.detector("yolo26n")), (yolos.outputs("yolo26n", 3), batch())
    for criterion in pair:
        criterion.one2many.assigner.register_forward_pre_hook(editing)
    for _ in range(2):
        assert_close(*(loss_and_gradients(x, *given) for x in pair))


def test_objects_may_come_in_any_order(plain):
    (ours, stock), given, inputs = criteria(plain), predictions(3), batch()
    order = torch.randperm(len(inputs["cls"]))
    shuffled = {name: inputs[name][order] for name in ("batch_idx", "cls", "bboxes")}
    expected = loss_and_gradients(stock, given, inputs)
    assert_close(loss_and_gradients(ours, given, shuffled), expected)


def test_upright_labels_for_a_rotated_model_get_the_stock_error():
    ours, _ = criteria(yolos.detector("yolo11n-obb"))
    with pytest.raises(TypeError, match="OBB dataset"):
        ours(predictions(3), batch())


def step(model, inputs):
    loss, _ = model.to(inputs["img"].device)(inputs)
    head = [each for each in model.model[-1].parameters() if each.requires_grad]
    return loss, *torch.autograd.grad(loss.sum(), head, materialize_grads=True)


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n"])
def test_a_step_of_the_whole_model(backend, name):
    inputs, plain = batch(), yolos.detector(name)
    models = accelerate(copy.deepcopy(plain)), copy.deepcopy(plain)
    actual, expected = (backend(step, model, inputs) for model in models)
    assert expected[0].min() > 0
    assert_close(actual, expected)


def test_the_assigner_on_the_benchmarks_scene(ultralytics):
    gt, labels, points, guesses, scores, real = detection.task_aligned("", 320, (3, 40)).build(
        "cpu"
    )
    stock = ultralytics.utils.tal.TaskAlignedAssigner(10, 80, 0.5, 6.0, [8, 16, 32])
    padded = labels[..., None].float(), gt * real[..., None], real[..., None].float()
    _, _, by_class, _, rows = stock(scores, guesses, points, *padded)
    ours = tkernels.assign_task_aligned(
        gt, labels, points, guesses, scores, min_side=16, gt_mask=real
    )
    torch.testing.assert_close(ours.scores, by_class.sum(-1))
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


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n-obb"])
def test_copies_stay_accelerated_and_restore_undoes_it(name):
    plain = yolos.detector(name)
    fast, inputs = accelerate(accelerate(copy.deepcopy(plain))), batch(name=name)
    before_first_step = copy.deepcopy(fast)
    expected = step(fast, inputs)
    for twin in (before_first_step, pickle.loads(pickle.dumps(fast))):
        assert_equal(step(twin, inputs), expected)
        assert type(twin.criterion) is type(fast.criterion) is not type(plain.init_criterion())
        assert twin.state_dict().keys() == plain.state_dict().keys()
        assert type(habits.reloaded(twin).criterion) is type(plain.init_criterion())
        assert b"tkernels" in pickle.dumps(twin.criterion)
        assert b"tkernels" not in pickle.dumps(restore(twin))


def test_what_is_no_yolo_detector_is_refused(ultralytics, tmp_path):
    with pytest.raises(TypeError, match="must be an Ultralytics detection model, got Linear"):
        accelerate(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="must be an Ultralytics detection model, got YOLO"):
        accelerate(ultralytics.YOLO("yolo11n-cls.yaml"))
    layers = (
        "backbone: [[-1, 1, Conv, [8, 3, 8]]]\nhead: [[[0], 1, RTDETRDecoder, [2, 32, 4, 1, 2, 1]]]"
    )
    (tmp_path / "rtdetr-small.yaml").write_text(f"nc: 2\n{layers}")
    with pytest.raises(TypeError, match="loss is that of RT-DETR, of which no part is known"):
        accelerate((whole := ultralytics.RTDETR(str(tmp_path / "rtdetr-small.yaml"))).model)
    assert b"tkernels" not in pickle.dumps((whole.model, whole.callbacks))
    assert b"tkernels" in pickle.dumps(accelerate(whole).callbacks["on_val_start"])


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
    assert expected[0] < 0.999 * before[0]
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
        ("loss", "make_anchors", lambda stock: lambda maps, strides, _: stock(maps, strides, 0.1)),
        ("loss", "xywh2xyxy", grown),
        ("loss.v8DetectionLoss", "preprocess", lambda f: lambda *a, **k: f(*a, **k)[:, :4].clone()),
        ("loss.v8DetectionLoss", "bbox_decode", lambda stock: lambda *args: stock(*args) + 0.3),
        ("criterion", "preprocess", lambda f: lambda *a, **k: f(*a, **k)[:, :4].clone()),
        ("criterion", "bce", lambda stock: lambda x, y: stock(x, y).view(-1) ** 2),
        ("criterion", "bbox_loss", lambda stock: lambda *args: (stock(*args)[0][None], 0.0)),
    ],
)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_patch_after_accelerate_is_honoured(ultralytics, plain, monkeypatch, owner, name, change):
    pair, given = criteria(plain), (predictions(3), batch())
    before = loss_and_gradients(pair[0], *given)
    if owner in ("assigner", "bbox_loss"):
        parts = [getattr(criterion, owner) for criterion in pair]
    elif owner == "criterion":
        parts = pair
    else:
        parts = [operator.attrgetter(owner)(ultralytics.utils)]
    for part in parts:
        monkeypatch.setattr(part, name, change(getattr(part, name)))
    actual, expected = (loss_and_gradients(criterion, *given) for criterion in pair)
    assert_close(actual, expected)
    assert not torch.allclose(torch.stack(expected[:3]), torch.stack(before[:3]), rtol=1e-3)


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        ("loss", "probiou", lambda stock: lambda *a, **k: stock(*a, **k) ** 2),
        ("tal", "probiou", lambda stock: lambda *args: stock(*args) ** 2),
        ("tal", "xywhr2xyxyxyxy", lambda stock: lambda boxes: stock(boxes) + 9),
        ("loss.RotatedBboxLoss", "floor", lambda stock: 1.0),
        ("loss.v8OBBLoss", "calculate_angle_loss", lambda f: lambda *args: f(*args, lambda_val=1)),
        (
            "tal.TaskAlignedAssigner",
            "select_topk_candidates",
            lambda f: lambda *a, **k: 0 * f(*a, **k),
        ),
    ],
)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_patch_of_a_rotated_model_is_honoured(ultralytics, monkeypatch, owner, name, change):
    pair, given = criteria(yolos.detector("yolo11n-obb")), (predictions(3), batch(name="obb"))
    before, part = (
        loss_and_gradients(pair[0], *given),
        operator.attrgetter(owner)(ultralytics.utils),
    )
    monkeypatch.setattr(part, name, change(getattr(part, name)))
    actual, expected = (loss_and_gradients(criterion, *given) for criterion in pair)
    assert_close(actual, expected)
    assert not torch.allclose(torch.stack(expected[:4]), torch.stack(before[:4]), rtol=1e-3)


def test_a_users_subclass_of_the_loss_keeps_its_own_work(ultralytics, plain, caplog):
    class Halved(ultralytics.utils.loss.v8DetectionLoss):
        def get_assigned_targets_and_loss(self, preds, batch):
            assignment, terms, logged = super().get_assigned_targets_and_loss(preds, batch)
            return assignment, terms / 2, logged

    model, given = copy.copy(plain), (predictions(3), batch())
    model.criterion = Halved(plain)
    with caplog.at_level(logging.INFO, LOGGER):
        pair = accelerate(model).criterion, Halved(plain)
    assert_close(*(loss_and_gradients(x, *given) for x in pair))
    assert caplog.messages[:2] == [
        "terms is not switched: the loss has its own get_assigned_targets_and_loss",
        "Switched in Halved: assigner, bbox_loss",
    ]


@pytest.mark.parametrize(
    ("name", "module", "cls", "old", "new", "part"),
    [
        ("yolo11n", "loss", "BboxLoss", "CIoU=True", "DIoU=True", "bbox_loss"),
        ("yolo11n", "tal", "TaskAlignedAssigner", "CIoU=True", "DIoU=True", "assigner"),
        ("yolo11n", "loss", "v8DetectionLoss", ".sigmoid()", ".softmax(-1)", "terms"),
        (
            "yolo11n",
            "loss",
            "v8DetectionLoss",
            "hyp.cls",
            'hyp.cls * batch.get("gain", 1)',
            "terms",
        ),
        ("yolo11n-obb", "loss", "v8OBBLoss", "lambda_val=3", "lambda_val=2", "terms"),
    ],
)
def test_an_edit_of_the_source_is_honoured(
    ultralytics, monkeypatch, caplog, name, module, cls, old, new, part
):
    plain, module = yolos.detector(name), getattr(ultralytics.utils, module)
    habits.edit_source(monkeypatch, module, cls, old, new)
    for user in (ultralytics.utils.loss, ultralytics.nn.tasks):
        monkeypatch.setattr(user, cls, getattr(module, cls), raising=False)
    given = predictions(3), batch(name=name) | {"gain": 2}
    assert_close(*(loss_and_gradients(criterion, *given) for criterion in criteria(plain)))
    assert caplog.messages == [
        f"{part} is not switched: the loss gives other results than ours on a trial scene"
    ]


def test_a_loss_of_which_nothing_can_be_switched_is_refused(ultralytics, plain, monkeypatch):
    for module in (ultralytics.utils.loss, ultralytics.utils.tal):
        monkeypatch.setattr(module, "bbox_iou", as_diou(module.bbox_iou))
    monkeypatch.setattr(ultralytics.utils.loss, "xywh2xyxy", lambda boxes: boxes)
    with pytest.raises(TypeError, match="loss has its own bbox_iou, and has its own xywh2xyxy"):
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
