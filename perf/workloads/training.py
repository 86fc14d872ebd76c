"""Whole training steps, stock and accelerated: the network, the loss, backward and the optimiser.

The weights are random, and the same for every contender.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tkernels.compat import pyg, torchvision, transformers
from tkernels.inputs.boxes import random_boxes

from .. import tensors
from ..results import COMPILED, TRAINING
from ..workload import Contender, Inputs, Workload
from . import graphs, scenes

_DETECTOR_CLASSES = 91
_BATCHES = 4


class Graph(NamedTuple):
    """The sizes of a data set. Its edges are drawn from a power law."""

    name: str
    nodes: int
    edges: int
    features: int
    classes: int


ARXIV = Graph("arxiv", graphs.NODES, graphs.EDGES, 128, 40)
CORA = Graph("cora", 2708, 10_556, 1433, 7)


class Model(NamedTuple):
    name: str
    needs: str  # the library that it comes from
    build: Callable[[], nn.Module]
    accelerate: Callable[[Any], Any]
    batches: Callable[[], Inputs]  # on torch's default device; the steps take them in turn
    loss: Callable[..., Tensor]  # of the module and a batch
    compiles: bool = False  # into one graph, so that `torch.compile` is a rival


def workloads() -> Iterator[Workload]:
    for dtype in (torch.float32, torch.bfloat16):
        for model in (retinanet(), detr(), gcn(ARXIV), gat(ARXIV)):
            yield step(model, dtype)
    for model in (gcn(CORA), gat(CORA)):
        yield step(model, torch.float32)


def step(model: Model, dtype: torch.dtype) -> Workload:
    """bfloat16 is under autocast."""

    def prepare(switch: Callable[[Any], Any], *batches: Any) -> Inputs:
        device = tensors.within(batches)[0].device
        torch.manual_seed(0)  # for the weights, and then for the first step's dropout
        with device:
            module = switch(model.build()).train()
        optimizer = torch.optim.AdamW(module.parameters(), lr=1e-5, fused=True)
        return module, optimizer, itertools.cycle(batches), device.type

    def run(module: nn.Module, optimizer: Any, batches: Iterator[Any], device_type: str) -> Any:
        batch = torch.compiler.disable(_next)(batches)
        with torch.autocast(device_type, dtype, enabled=dtype != torch.float32):
            loss = model.loss(module, *batch)
        return torch.compiler.disable(_update)(loss, module, optimizer)

    names = ("stock", COMPILED) if model.compiles else ("stock",)
    as_it_comes = functools.partial(prepare, lambda module: module)
    return Workload(
        family=TRAINING,
        name=f"training/{model.name}",
        dtype=dtype,
        inputs=model.batches,
        run=run,
        needs=model.needs,
        prepare=functools.partial(prepare, model.accelerate),
        rivals=tuple(Contender(name, run, model.needs, as_it_comes) for name in names),
        judged_on_device=True,
        observe=lambda result, *batches: [x.to(dtype) for x in result],
        sums=True,
        breaks_ties=True,
        capturable=False,
    )


def _next(batches: Iterator[Any]) -> Any:
    return next(batches)


def _update(loss: Tensor, module: nn.Module, optimizer: Any) -> tuple[Tensor, Tensor]:
    """Returns what the contenders must agree on: the loss, and the norm of all gradients."""
    loss.backward()
    norm = nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm


def _annotated(images: int, side: int) -> Iterator[tuple[Tensor, list[Tensor], list[Tensor]]]:
    """Images with boxes from 0 to 1, and their labels. Each batch has other numbers of boxes."""
    for turn in range(_BATCHES):
        counts = [n + turn for n in scenes.counts(images + turn)[turn:]]
        boxes = [random_boxes(n, sides=(0.05, 0.6)) for n in counts]
        labels = [torch.randint(1, _DETECTOR_CLASSES, (n,)) for n in counts]
        yield torch.rand(images, 3, side, side), boxes, labels


def retinanet(images: int = 8, side: int = 640) -> Model:
    """With a ResNet-50 and a feature pyramid."""

    def build() -> nn.Module:
        from torchvision.models.detection import retinanet_resnet50_fpn

        return retinanet_resnet50_fpn(weights_backbone=None, min_size=side, max_size=side)

    def batches() -> Inputs:
        return tuple(
            ([*pixels], [{"boxes": x * side, "labels": y} for x, y in zip(*truth, strict=True)])
            for pixels, *truth in _annotated(images, side)
        )

    def loss(module: nn.Module, pixels: list[Tensor], targets: list[Any]) -> Tensor:
        return torch.stack([*module(pixels, targets).values()]).sum()

    return Model("retinanet", "torchvision", build, torchvision.accelerate, batches, loss)


def detr(images: int = 8, side: int = 640) -> Model:
    """With a ResNet-50, and the losses of all six decoder layers."""

    def build() -> nn.Module:
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        backbone = ResNetConfig(out_features=["stage4"])
        options: Any = {"num_labels": _DETECTOR_CLASSES, "auxiliary_loss": True}
        return DetrForObjectDetection(DetrConfig(backbone_config=backbone, **options))

    def target(boxes: Tensor, labels: Tensor) -> dict[str, Tensor]:
        low, high = boxes.chunk(2, -1)
        return {"boxes": torch.cat([(low + high) / 2, high - low], -1), "class_labels": labels}

    def batches() -> Inputs:
        return tuple(
            (pixels, [*map(target, *truth)]) for pixels, *truth in _annotated(images, side)
        )

    def loss(module: nn.Module, pixels: Tensor, targets: list[Any]) -> Tensor:
        return module(pixels, labels=targets).loss

    return Model("detr", "transformers", build, transformers.accelerate, batches, loss)


def _graph_network(kind: str, graph: Graph, **options: Any) -> Model:
    """Three layers of width 256, on the whole graph."""

    def build() -> nn.Module:
        import torch_geometric.nn

        return getattr(torch_geometric.nn, kind)(graph.features, 256, 3, graph.classes, **options)

    def batches() -> Inputs:
        x = torch.randn(graph.nodes, graph.features)
        pairs = torch.stack([scenes.power_law(graph.edges, graph.nodes) for _ in range(2)])
        return ((x, pairs, torch.randint(graph.classes, (graph.nodes,))),)

    def loss(module: nn.Module, x: Tensor, pairs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(module(x, pairs), labels)

    name = f"{kind.lower()}-{graph.name}"
    return Model(name, "torch_geometric", build, pyg.accelerate, batches, loss, compiles=True)


def gcn(graph: Graph) -> Model:
    return _graph_network("GCN", graph, cached=True)


def gat(graph: Graph) -> Model:
    return _graph_network("GAT", graph, heads=8)
