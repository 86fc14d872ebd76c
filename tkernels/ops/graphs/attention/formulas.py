"""An edge's logit and its message, in torch. `given` holds a row for each edge, but for `att`."""

import torch
from torch import Tensor

from tkernels.ops.graphs.attention.operands import Operands, Scoring


def scored(given: Operands, scoring: Scoring) -> Tensor:
    """The key for "dot", and the leaky ReLU's input for "additive"."""
    x = given.key if scoring.score == "dot" else given.key + given.query
    return x if given.edge is None else x + given.edge


def logit(given: Operands, scoring: Scoring, scored: Tensor) -> Tensor:
    factor = scoring.number(scored.shape[-1])
    if scoring.score == "dot":
        return factor * (given.query * scored).sum(-1)
    activated = torch.nn.functional.leaky_relu(scored, factor)
    return (activated if given.att is None else given.att * activated).sum(-1)


def message(given: Operands, scoring: Scoring) -> Tensor:
    if scoring.score == "dot" and given.edge is not None:
        return given.value + given.edge
    return given.value
