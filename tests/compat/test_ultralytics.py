"""Ultralytics is an optional oracle here. Only its results are used."""

import copy
import pickle

import pytest
import torch
from PIL import Image

import tkernels
from perf.workloads import detection
from tests.support import INF, NAN, assert_equal, boxes
from tkernels.compat.ultralytics import accelerate, restore


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("yolo")))
        yield pytest.importorskip("ultralytics")
    torch.set_num_threads(1)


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
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=1e-4 * float(theirs.detach().abs().max())
        )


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


def test_a_rule_that_only_behaves_differently_is_refused(ultralytics, plain, monkeypatch):
    with pytest.raises(TypeError, match="must be an Ultralytics detection model, got Linear"):
        accelerate(torch.nn.Linear(1, 1))
    model = copy.deepcopy(plain)
    model.criterion = model.init_criterion()
    assigner = model.criterion.assigner
    with monkeypatch.context() as patch:
        patch.setattr(assigner, "topk2", 3)
        with pytest.raises(TypeError, match="other results on a trial scene"):
            accelerate(model)

    def unwidened(self, points, gt, *rest, **options):
        self = copy.copy(self)
        self.stride_val = 0
        return select(self, points, gt, *rest, **options)

    select = type(assigner).select_candidates_in_gts
    monkeypatch.setattr(type(assigner), "select_candidates_in_gts", unwidened)
    with pytest.raises(TypeError, match="other results on a trial scene"):
        accelerate(model)
    assert b"tkernels" not in pickle.dumps(model)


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
