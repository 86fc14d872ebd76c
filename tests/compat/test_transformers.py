"""The loss of each kind of DETR, before and after `accelerate`."""

import copy
import gc
import itertools
import pickle
import types
import weakref

import pytest
import torch
from torch.utils._pytree import tree_map_only

from perf.static.census import Census
from perf.workloads import detr, scenes
from perf.workloads.detr import evaluate, with_gradients
from tests.compat import habits
from tests.compat.detrs import (
    CLASSES,
    LOSSES,
    MODELS,
    QUERIES,
    arguments,
    assert_same,
    batch,
    build,
    step,
    stock_and_ours,
)
from tests.support import INF, NAN, assert_equal, dtypes
from tkernels.compat.transformers import accelerate, restore
from tkernels.testing import record

transformers = pytest.importorskip("transformers")
every_loss = pytest.mark.parametrize("name", LOSSES)


@pytest.mark.parametrize("kind", MODELS)
def test_a_models_terms_and_gradients_are_the_same(backend, kind, caplog):
    inputs = batch(kind)
    expected = backend(step, build(kind), inputs)
    assert expected[0].isfinite()
    assert_same(backend(step, accelerate(build(kind)), inputs), expected)
    assert "not switched" not in caplog.text


@pytest.mark.parametrize("kind", ["detr", "rt-detr", "d-fine", "rf-detr", "grounding-dino"])
def test_a_model_in_validation(kind):
    """There are no denoising queries then, and RF-DETR has one group of queries."""
    inputs, models = batch(kind), (accelerate(build(kind)), build(kind))
    with torch.inference_mode():
        assert_same(*(model.eval()(**inputs).loss_dict for model in models))


@every_loss
def test_each_terms_own_gradients_are_the_same(backend, name):
    """In the total, a term with a small weight could hide behind the others."""

    def by_term(module, given):
        leaves = [x.requires_grad_() for x in given.values() if is_prediction(x)]
        terms = evaluate(module, given)[1]
        sums = {
            kind: sum(x * (1 + n) for n, (key, x) in enumerate(terms.items()) if kind in key)
            for kind in {key.split("_")[1] for key in terms if key.startswith("loss")}
        }
        return terms, {
            kind: torch.autograd.grad(x, leaves, retain_graph=True, materialize_grads=True)
            for kind, x in sorted(sums.items())
        }

    (stock, ours), given = stock_and_ours(name), arguments(name)
    assert_same(backend(by_term, ours, given), backend(by_term, stock, given))


def is_prediction(x):
    return torch.is_tensor(x) and x.is_floating_point()


@every_loss
def test_images_without_objects(backend, name):
    stock, ours = stock_and_ours(name)
    for shape, counts in itertools.product(habits.EMPTY_BOXES, habits.PLACES):
        given = arguments(name, counts)
        for target, n in zip(given["labels"], counts, strict=True):
            target["boxes"] = habits.centred(habits.awkward_boxes(n))
        expected = backend(with_gradients, stock, given)
        for target in given["labels"]:
            target["boxes"] = target["boxes"] if len(target["boxes"]) else torch.zeros(shape)
        assert_same(backend(with_gradients, ours, given), expected)


@every_loss
@dtypes([torch.float16, torch.bfloat16])
def test_under_autocast_the_loss_is_that_of_the_predictions_values(backend, name, dtype):
    (stock, ours), given = stock_and_ours(name), arguments(name)
    halves = {key: x.to(dtype) for key, x in given.items() if is_prediction(x)}
    with torch.autocast(backend.device.type, dtype):
        *actual, gradients = backend(with_gradients, ours, given | halves)
    widened = {key: x.float() for key, x in halves.items()}
    *expected, wanted = backend(with_gradients, stock, given | widened)
    assert_same(actual, expected)
    wanted = tree_map_only(torch.Tensor, lambda x: x.to(dtype), wanted)
    assert_same(gradients, wanted, share=torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", ["detr", "rt-detr", "rf-detr"])
def test_a_model_under_autocast_is_within_its_roundings_of_the_stock_one(kind):
    inputs = batch(kind, (2, 0, 3))
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (step(x, inputs) for x in (accelerate(build(kind)), build(kind)))
    assert actual[0].dtype == torch.float32
    assert actual[2].isfinite().all()
    assert_same(actual[0], expected[0].float(), share=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("name", ["deformable-detr", "rt-detr"])
def test_a_saturated_half_precision_logit_does_not_win_the_match(backend, name):
    _, ours = stock_and_ours(name)
    ours.config.auxiliary_loss, target = False, [0.3, 0.3, 0.2, 0.2]
    given = {
        "logits": torch.tensor([[3.0], [9]]).expand(1, 2, CLASSES).half(),
        "pred_boxes": torch.tensor([[target, [0.8, 0.8, 0.1, 0.1]]]),
        "labels": [{"boxes": torch.tensor([target]), "class_labels": torch.tensor([0])}],
    }
    assert backend(evaluate, ours, given)[1]["loss_bbox"] == 0


def test_rf_detrs_class_term_stays_finite_where_a_sigmoid_rounds_to_one():
    (stock, ours), given = stock_and_ours("rf-detr"), arguments("rf-detr")
    given["logits"][1, 0, 0] = 20  # in the image without objects
    exact = tree_map_only(torch.Tensor, lambda x: x.double() if is_prediction(x) else x, given)
    assert_same(evaluate(ours, given)[0], evaluate(stock, exact)[0].float())


def test_layers_with_other_numbers_of_queries():
    (stock, ours), given = stock_and_ours("detr"), arguments("detr")
    given |= {key: given[key][:, 5:] for key in ("logits", "pred_boxes")}
    assert_same(with_gradients(ours, given), with_gradients(stock, given))


def test_d_fine_with_sides_beyond_its_bins_and_layers_that_equal_the_last():
    (stock, ours), given = stock_and_ours("d-fine"), arguments("d-fine")
    given["initial_reference_points"][..., ::2, 2:] /= 100
    given["predicted_corners"][:, 0] = given["predicted_corners"][:, -1]
    actual = with_gradients(ours, given)
    assert actual[1]["loss_ddf_aux_0"] == 0
    assert_same(actual, with_gradients(stock, given))


def test_grounding_dino_with_another_prompt_for_each_image(backend):
    (stock, ours), given = stock_and_ours("grounding-dino"), arguments("grounding-dino", (4, 2, 5))
    given["label_maps"] = tuple(x.repeat(n, 1) for n, x in enumerate(given["label_maps"], 1))
    given["text_mask"][0, :, 9:] = False
    for key in ("logits", "outputs_class", "encoder_logits"):
        given[key].masked_fill_(~given["text_mask"], -INF)  # as the model does
    assert_same(backend(with_gradients, ours, given), backend(with_gradients, stock, given))


@pytest.mark.parametrize("name", ["ForSegmentationLoss", "DeformableDetrForSegmentationLoss"])
def test_the_terms_of_masks_stay_theirs(backend, name):
    (stock, ours), given = stock_and_ours("detr"), arguments("detr", (4, 7))
    for module in (stock, ours):
        module.loss_function = getattr(transformers.loss.loss_utils, name)
        module.config.focal_alpha = 0.25
    for each in given["labels"]:
        each["masks"] = torch.rand(len(each["boxes"]), 8, 8)
    given["pred_masks"] = torch.randn(2, QUERIES, 8, 8)
    actual, expected = (backend(with_gradients, x, given) for x in (accelerate(ours), stock))
    assert_same(actual, expected)
    assert actual[1]["loss_dice"] == expected[1]["loss_dice"]
    assert restore(ours).loss_function is stock.loss_function


class Waits(Census):
    """Also counts the copies to a device that wait for it, and notes the device assertions."""

    def __init__(self):
        super().__init__()
        self.assertions = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu and "device" in kwargs:
            self.syncs += kwargs["device"].type != "cpu" and not kwargs.get("non_blocking")
        if func is torch.ops.aten._assert_async.msg:
            self.assertions.append(args[1])
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.kernel
@pytest.mark.parametrize("model", detr.MODELS, ids=lambda each: each.name)
def test_a_quarter_of_the_operators_and_no_wait(model):
    """In the forward loss, for a batch of 8. Reading a meta tensor would raise."""
    model, lengths = model._replace(queries=52, classes=CLASSES), scenes.counts(8)
    given, ours = detr.arguments(model, lengths), detr.headless(model, True)
    with Census() as stock:
        evaluate(detr.headless(model, False), given)
    evaluate(ours, given)  # the first call has the trials
    given = tree_map_only(torch.Tensor, lambda x: x.to("meta"), given)
    with record(compile=False) as launches, Waits() as found:
        evaluate(ours, given)
    assert found.syncs == 0
    assert found.operators + sum(len(plan.steps) for plan in launches.plans) <= stock.operators / 4
    assert any("negative side" in each for each in found.assertions)


def spoil(given, where, coordinate, value):
    boxes = given["labels"][2]["boxes"] if where == "target" else given[where]
    index = {"target": -1, "pred_boxes": (1, -1), "outputs_coord": (0, 0, -1)}[where]
    boxes[index][coordinate] = value


@pytest.mark.parametrize("name", ["detr", "rt-detr", "rf-detr", "grounding-dino"])
@pytest.mark.parametrize("where", ["target", "pred_boxes", "outputs_coord"])
@pytest.mark.parametrize(("coordinate", "value"), [(0, NAN), (3, -0.1)])
def test_an_invalid_box_is_refused_even_if_it_is_not_matched(name, where, coordinate, value):
    spoil(given := arguments(name), where, coordinate, value)
    for module in stock_and_ours(name):
        with pytest.raises(ValueError, match="corner"):
            evaluate(module, given)


def test_an_invalid_denoising_box_is_refused():
    given = arguments("rt-detr")
    given["outputs_coord"][0, 1, 0, 2] = -0.1
    for module in stock_and_ours("rt-detr"):
        with pytest.raises(ValueError, match="corner"):
            evaluate(module, given)


@pytest.mark.parametrize("name", ["detr", "deformable-detr"])
def test_nan_logits_spoil_their_own_layers_class_term(backend, name):
    (stock, ours), given = stock_and_ours(name), arguments(name, (3, 5))
    expected = backend(evaluate, stock, given)[1]
    given["logits"][1] = NAN
    terms = backend(evaluate, ours, given)[1]
    assert [key for key, x in terms.items() if not x.isfinite()] == ["loss_ce"]
    assert_same(terms["loss_ce_0"], expected["loss_ce_0"])


@every_loss
def test_a_label_beyond_the_classes_is_refused(name):
    given = arguments(name)
    given["labels"][0]["class_labels"][0] = CLASSES + 1
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        evaluate(stock_and_ours(name)[1], given)


def test_boxes_without_their_labels_are_refused():
    given = arguments("detr", (3, 2))
    first, second = given["labels"]
    first["boxes"], second["boxes"] = second["boxes"], first["boxes"]
    with pytest.raises(ValueError, match=r"got \[2, 3\] boxes and \[3, 2\] class labels"):
        evaluate(stock_and_ours("detr")[1], given)


def test_no_prediction_waits_for_the_garbage_collector():
    (_, ours), given = stock_and_ours("rt-detr"), arguments("rt-detr")
    evaluate(ours, given)
    gc.disable()
    try:
        evaluate(ours, given)
        prediction = weakref.ref(given.pop("enc_topk_logits"))
        assert prediction() is None
    finally:
        gc.enable()


def test_torch_compile_leaves_the_loss_eager():
    (stock, ours), graphs = stock_and_ours("rt-detr"), []

    def note(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda given: 2 * evaluate(ours, given)[0], backend=note)
    for counts in ((3, 1), (2, 7)):
        given = arguments("rt-detr", counts)
        assert_same(compiled(given), 2 * evaluate(stock, given)[0])
    assert len(graphs) == 1


def test_a_checkpoint_is_the_stock_models():
    model, inputs = accelerate(build("d-fine")), batch("d-fine")
    step(model, inputs)
    assert habits.reloaded(model).loss_function is build("d-fine").loss_function


def test_copies_stay_accelerated_and_restore_undoes_it():
    plain = build("deformable")
    fast = accelerate(torch.nn.Sequential(accelerate(copy.deepcopy(plain))))[0]
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(twin.loss_function) is type(fast.loss_function) is not type(plain.loss_function)
        assert_equal(twin.state_dict(), plain.state_dict())
        assert restore(twin).loss_function is plain.loss_function
        assert vars(twin).keys() == vars(plain).keys()


def test_refusals():
    with pytest.raises(TypeError, match="loss of the DETR family, got Linear"):
        accelerate(torch.nn.Linear(1, 1))
    model = build("detr")
    stock = model.loss_function
    model.loss_function = torch.nn.functional.l1_loss
    with pytest.raises(TypeError, match="got DetrForObjectDetection with the loss l1_loss"):
        accelerate(model)

    rewritten = types.FunctionType(
        (lambda logits: None).__code__, stock.__globals__, stock.__name__
    )
    model.loss_function = rewritten
    with pytest.raises(TypeError, match=r"release of transformers, \w+ must use ImageLoss"):
        accelerate(model)
    assert model.loss_function is rewritten
