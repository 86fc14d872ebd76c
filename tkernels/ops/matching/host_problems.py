"""The problems of one call on the CPU, each cut down to its real rows and columns.

They are NumPy arrays: small operations cost less than torch's, and `argmax` is vectorised.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

UNMATCHED, IGNORED = -1, -2


class HostProblem(NamedTuple):
    """Where one problem lies in its batch, and which of its rows and columns are not masked."""

    by_row: Any  # its index into the scores, and into results that have an entry for each row
    by_col: Any  # its index into results that have an entry for each column
    rows: np.ndarray  # the numbers of the rows that are not masked
    cols: np.ndarray

    def real(self, matrix: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """A slice of the real rows of its matrix, without the masked columns."""
        numbers = self.rows[rows]
        matrix = matrix[rows] if len(self.rows) == len(matrix) else matrix[numbers]
        return matrix if len(self.cols) == matrix.shape[1] else matrix[:, self.cols]


class HostBatch:
    """The problems in scores of `shape`, which are cut at `offsets` if there are any."""

    def __init__(
        self,
        shape: Sequence[int],
        offsets: Tensor | None,
        row_mask: Tensor | None,
        col_mask: Tensor | None,
    ) -> None:
        *batch, _, n_cols = shape
        self._bounds = None if offsets is None else offsets.tolist()
        self._row_shape = tuple(shape[:-1])
        self._col_shape = (*(batch if offsets is None else [len(offsets) - 1]), n_cols)
        self._row_mask = _broadcast(row_mask, self._row_shape)
        self._col_mask = _broadcast(col_mask, self._col_shape)

    def by_row(self, fill: int) -> np.ndarray:
        return np.full(self._row_shape, fill, np.int64)

    def by_col(self, fill: int, dtype: Any = np.int64) -> np.ndarray:
        return np.full(self._col_shape, fill, dtype)

    def __iter__(self) -> Iterator[HostProblem]:
        all_rows, all_cols = np.arange(self._row_shape[-1]), np.arange(self._col_shape[-1])
        for by_col in itertools.product(*map(range, self._col_shape[:-1])):
            by_row: Any = by_col
            rows = all_rows
            if self._bounds is not None:
                start, end = self._bounds[by_col[0] : by_col[0] + 2]
                by_row, rows = slice(start, end), all_rows[: end - start]
            if self._row_mask is not None:
                (rows,) = self._row_mask[by_row].nonzero()
            cols = all_cols if self._col_mask is None else self._col_mask[by_col].nonzero()[0]
            yield HostProblem(by_row, by_col, rows, cols)


def _broadcast(mask: Tensor | None, shape: tuple[int, ...]) -> np.ndarray | None:
    return None if mask is None else mask.expand(shape).numpy()


def as_array(score: Tensor) -> np.ndarray:
    """The scores as an array, with half precision widened to float32."""
    return (score if score.itemsize > 2 else score.float()).numpy(force=True)


def as_results(
    indices: Sequence[np.ndarray], scores: np.ndarray, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """An operator's tensors, with the scores last and in `dtype`."""
    return *map(torch.from_numpy, indices), torch.from_numpy(scores).to(dtype)


def rounded(dtype: np.dtype, *thresholds: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.array(thresholds, np.float64).astype(dtype)
