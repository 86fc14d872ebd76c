"""Scatter in torch, PyG and torch_scatter. Reductions take `(src, index, slots)`, along axis 0."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..workload import Contender, Inputs


def _index_add(src: Tensor, index: Tensor, slots: int) -> Tensor:
    return src.new_zeros(slots, *src.shape[1:]).index_add_(0, index, src)


def _scatter_add(src: Tensor, index: Tensor, slots: int) -> Tensor:
    out = src.new_zeros(slots, *src.shape[1:])
    return out.scatter_add_(0, index[:, None].expand_as(src), src)


def _amax(src: Tensor, index: Tensor, slots: int) -> Tensor:
    out = src.new_zeros(slots, *src.shape[1:])
    return out.scatter_reduce_(0, index[:, None].expand_as(src), src, "amax", include_self=False)


def _softmax(src: Tensor, index: Tensor, slots: int) -> Tensor:
    weights = (src - _amax(src.detach(), index, slots).index_select(0, index)).exp()
    return weights / _index_add(weights, index, slots).index_select(0, index)


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Without the filling of every new tensor, which the mode turns on as an aid to debugging."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        settings.fill_uninitialized_memory = fills


# Two kernels on a GPU, and which is the faster depends on the width, the dtype and the release.
INDEX_ADD, SCATTER_ADD = (
    Contender("index_add_", _index_add),
    Contender("scatter_add_", _scatter_add),
)
TORCH = {"max": Contender("torch", _amax), "softmax": Contender("torch", _softmax)}
DETERMINISTIC = Contender("deterministic torch", _index_add, context=_deterministic)


def pyg(reduce: str) -> Contender:
    """Its native path, even where it would hand over to torch_scatter."""

    def run(src: Tensor, index: Tensor, slots: int) -> Tensor:
        from torch_geometric import utils  # type: ignore[import-untyped, import-not-found]

        if reduce == "softmax":
            return utils.softmax(src, index, num_nodes=slots)
        return utils.scatter(src, index, 0, slots, reduce)

    def native() -> Any:
        return mock.patch("torch_geometric.typing.WITH_TORCH_SCATTER", False)

    return Contender("PyG", run, needs="torch_geometric", context=native)


def torch_scatter(reduce: str) -> Contender:
    def run(src: Tensor, index: Tensor, slots: int) -> Any:
        import torch_scatter  # type: ignore[import-untyped, import-not-found]

        return getattr(torch_scatter, f"scatter_{reduce}")(src, index, dim=0, dim_size=slots)

    return Contender("torch_scatter", run, needs="torch_scatter")


def _segment_reduce(src: Tensor, indptr: Tensor) -> Tensor:
    return torch.segment_reduce(src, "sum", offsets=indptr, unsafe=True)


def _segment_csr(src: Tensor, indptr: Tensor) -> Tensor:
    import torch_scatter

    return torch_scatter.segment_csr(src, indptr)


def _as_index(src: Tensor, indptr: Tensor) -> Inputs:
    return src, torch.repeat_interleave(indptr.diff(), output_size=len(src)), len(indptr) - 1


SEGMENTS = (
    replace(INDEX_ADD, prepare=_as_index),
    replace(SCATTER_ADD, prepare=_as_index),
    Contender("segment_reduce", _segment_reduce),
    Contender("torch_scatter", _segment_csr, needs="torch_scatter"),
)


def _with_flat_index(data: Tensor, indices: Tensor, updates: Tensor) -> Inputs:
    return data, 0, indices.squeeze(1), updates


# These take the arguments of `scatter_nd_`, where the indices are `[rows, 1]`.
INDEX_ADD_ROWS = Contender("index_add_", Tensor.index_add_, prepare=_with_flat_index)
INDEX_COPY_ROWS = Contender("index_copy_", Tensor.index_copy_, prepare=_with_flat_index)


def index_put(accumulate: bool) -> Contender:
    """To accumulate on a GPU it sorts the indices. `torch.compile` turns it into atomics."""

    def run(data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        return data.index_put_(indices.unbind(-1), updates, accumulate)

    return Contender("index_put_", run)
