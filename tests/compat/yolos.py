"""YOLO models and batches. Ultralytics is an optional oracle: only its results are used."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.compat import habits
from tests.support import boxes

HEIGHT, WIDTH = 128, 160


@pytest.fixture(scope="session")
def ultralytics(tmp_path_factory):
    """Offline, which also keeps it from sending analytics, and installing nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("yolo")))
        found = pytest.importorskip("ultralytics")
        patch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # it would download
        pytest.importorskip("ultralytics.models.yolo")
        torch.set_num_threads(1)
        yield found


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The CPU otherwise leaves the box loss, NMS and matching to Ultralytics."""
    for module in ("criterion", "stock"):
        monkeypatch.setattr(f"tkernels.compat.ultralytics.{module}.takes_cpu_path", lambda x: False)


@functools.cache
def detector(name):
    """A stock model, which all tests share."""
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = YOLO(f"{name}.yaml").model.train()
    model.args = get_cfg()
    return model


def batch(counts=(5, 0, 12), name=""):
    """With what the task of the model `name` needs."""
    images = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    found = {
        "img": torch.rand(len(counts), 3, HEIGHT, WIDTH),
        "batch_idx": images.float(),
        "cls": torch.randint(80, (sum(counts), 1)).float(),
        "bboxes": habits.centred(boxes(sum(counts), scale=0.5)),
    }
    if name.endswith("obb"):
        found["bboxes"] = torch.cat([found["bboxes"], torch.rand(sum(counts), 1) * 3 - 0.7], 1)
        found["bboxes"][1:2, 2] = 1.5 / WIDTH  # too thin to train on
    if name.endswith("seg"):
        found["masks"] = torch.randint(6, (len(counts), HEIGHT // 4, WIDTH // 4))
        found["sem_masks"] = torch.randint(80, (len(counts), HEIGHT // 8, WIDTH // 8))
    if name.endswith("pose"):
        found["cls"].zero_()
        places = found["bboxes"][:, None, :2] + torch.randn(sum(counts), 17, 2) / 20
        found["keypoints"] = torch.cat([places, torch.randint(3, (sum(counts), 17, 1))], 2)
    return found


def predictions(images, dtype=torch.float32, spread=1.0, bins=16):
    """Of one head. Boxes are a few cells wide, so that they overlap the true ones.

    Without bins a few are inverted. A loss passes over what its task does not need.
    """
    maps = [torch.empty(images, 0, HEIGHT // n, WIDTH // n) for n in (8, 16, 32)]
    count = sum(x.shape[2] * x.shape[3] for x in maps)
    distances = torch.randn(images, 4, bins, count) + 1.5 - torch.arange(bins)[:, None]
    found = {
        "boxes": distances.flatten(1, 2),
        "scores": torch.randn(images, 80, count) * spread,
        "angle": torch.rand(images, 1, count) * 3 - 0.7,
        "feats": maps,
    }
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype), found)


def outputs(name, images, dtype=torch.float32):
    """Made-up outputs of the model `name` in training, which has one head or two."""
    head, rand = detector(name).model[-1], functools.partial(torch.randn, images)

    def of_a_head():
        found = predictions(images, dtype, bins=head.reg_max)
        count = found["boxes"].shape[2]
        if name.endswith("seg"):
            found |= {"mask_coefficient": rand(32, count), "proto": rand(32, 32, 40)}
        if name.endswith("pose"):
            found |= {"kpts": rand(51, count), "kpts_sigma": rand(34, count)}
        return found

    has_two = getattr(head, "one2one_cv2", None) is not None
    return {"one2many": of_a_head(), "one2one": of_a_head()} if has_two else of_a_head()


def heads(criterion):
    return {getattr(criterion, name, criterion) for name in ("one2many", "one2one")}


def loss_and_gradients(criterion, given, inputs):
    """The terms, each on its own; what is logged; and the gradient for each prediction."""
    given = tree_map_only(torch.Tensor, lambda x: x.clone().requires_grad_(), given)
    leaves = [x for x in tree_leaves(given) if x.numel()]
    for head in heads(criterion):
        head.device = leaves[0].device
        head.proj, head.stride = head.proj.to(head.device), head.stride.to(head.device)
    loss, logged = criterion(given, inputs)
    gradients = torch.autograd.grad(loss.sum(), leaves, materialize_grads=True)
    return *loss.detach(), logged, *gradients


def assert_close(actual, expected, error=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, dict):
            assert list(ours) == list(theirs)
            assert_close(ours.values(), theirs.values(), error)
        else:
            largest = float(theirs.detach().abs().max())
            torch.testing.assert_close(ours, theirs, rtol=0, atol=error * largest)
