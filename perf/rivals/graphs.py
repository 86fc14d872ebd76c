"""A weighted sum over edges in PyG and in torch. Each takes `(x, source, target, weight)`."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from tkernels import SortedIndex

from ..workload import Contender, Inputs


def edge_list(*ends: Tensor | SortedIndex) -> Tensor:
    return torch.stack([x.index if isinstance(x, SortedIndex) else x for x in ends])


@functools.cache
def _summing_layer() -> Any:
    from torch_geometric.nn import SimpleConv

    return SimpleConv("sum")


PYG = Contender(
    "PyG",
    lambda x, edges, weight, layer: layer(x, edges, weight),
    needs="torch_geometric",
    prepare=lambda x, source, target, weight, grad: (
        (x, edge_list(source, target), weight, _summing_layer(), grad)
    ),
)


def _by_index_add(x: Tensor, source: Tensor, target: SortedIndex, weight: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, target.index, weight[..., None] * x[source])


INDEX_ADD = Contender("index_add_", _by_index_add)


class _Product(torch.autograd.Function):
    """With the transpose made beforehand. Left to itself, torch makes it in every backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transpose: Tensor) -> Tensor:
        ctx.transpose = transpose
        return torch.sparse.mm(matrix, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return torch.sparse.mm(ctx.transpose, grad), None, None


def _as_csr(x: Tensor, source: Any, target: Any, weight: Tensor, grad: Tensor) -> Inputs:
    def matrix(rows: Any, cols: Any) -> Tensor:
        entries = torch.sparse_coo_tensor(edge_list(rows, cols), weight, (len(x), len(x)))
        csr = entries.coalesce().to_sparse_csr()
        narrow = csr.crow_indices().int(), csr.col_indices().int()
        return torch.sparse_csr_tensor(*narrow, csr.values(), csr.shape)

    with warnings.catch_warnings(action="ignore"):  # that CSR is in beta
        matrices = matrix(target, source), matrix(source, target)
    return x, lambda x: _Product.apply(x, *matrices), grad


SPARSE_MM = Contender(
    "sparse.mm", lambda x, multiply: multiply(x), prepare=_as_csr, countable=False
)
