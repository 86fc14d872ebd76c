"""Every layer that the PyG adapter fuses, with its constructor's options and its arguments."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tests.compat.graph_layers import nn

models = nn.models
EITHER = False, True


@dataclass
class Inputs:
    """Makes a layer's arguments. `choose` takes the first of its choices unless it is given."""

    sources: int
    targets: int
    edges: int
    width: int = 4
    is_pair: bool = False
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    choose: Callable = lambda choices: choices[0]

    def floats(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device, requires_grad=True)

    def integers(self, limit, count):
        return torch.randint(limit, (count,), device=self.device)

    def x(self, width=None):
        both = [self.floats(n, width or self.width) for n in (self.sources, self.targets)]
        return tuple(both) if self.is_pair else both[0]

    def pairs(self):
        """The last two nodes are isolated."""
        return torch.stack([self.integers(n - 2, self.edges) for n in (self.sources, self.targets)])

    def weight(self):
        return (self.floats(self.edges).detach().sigmoid() + 0.5).requires_grad_()

    def weight_or_none(self):
        return self.choose([None, self.weight().detach(), self.weight()])

    def edge_attr(self, width):
        return None if width is None else self.floats(self.edges, width)


@dataclass
class Entry:
    """`make` takes the width and options, and `arguments` takes `Inputs` and the layer."""

    make: Callable
    arguments: Callable
    options: dict = field(default_factory=dict)
    takes_pairs: bool = False
    operator: str = "gather_scatter"


def plain(g, layer):
    return g.x(), g.pairs()


def weighted(g, layer):
    return g.x(), g.pairs(), g.weight_or_none()


def with_edges(g, layer):
    return g.x(), g.pairs(), g.edge_attr(layer.edge_dim)


def square(cls, *more):
    return lambda width, **options: cls(width, width, *more, **options)


def sized(cls, *more):
    return lambda width, **options: cls(width, *more, **options)


def unsized(cls, *more):
    return lambda width, **options: cls(*more, **options)


def with_mlp(cls):
    return lambda width, **options: cls(torch.nn.Linear(width, width), **options)


def with_heads(cls):
    def make(width, heads=4, is_split=False, **options):
        return cls((width, width) if is_split else width, width // heads, heads, **options)

    return make


def normalised(cls, *more):
    """For a layer that refuses self-loops without the normalisation."""
    return lambda width, normalize=True, add_self_loops=True, **options: cls(
        width, *more, normalize=normalize, add_self_loops=normalize and add_self_loops, **options
    )


def hypergraph(width, heads=1, use_attention=False, **options):
    heads = heads if use_attention else 1
    return nn.HypergraphConv(width, width // heads, use_attention, heads=heads, **options)


RELATION = "a", "to", "b"


def han_arguments(g, layer):
    x = g.x()
    return dict(zip("ab", x if g.is_pair else (x, x), strict=True)), {RELATION: g.pairs()}


FLOW = {"flow": ("source_to_target", "target_to_source")}
ANY = FLOW | {"aggr": ("sum", "mean", "max", "min")}
BIAS, LOOPS, CACHED, NORMALIZE = (
    {name: EITHER} for name in ("bias", "add_self_loops", "cached", "normalize")
)
HOPS, DROPOUT = {"K": (1, 3)}, {"dropout": (0.0, 0.4)}
HEADS = {"heads": (1, 2), "concat": EITHER} | DROPOUT | BIAS
ATTENTION = HEADS | FLOW | {"edge_dim": (None, 3), "is_split": EITHER}
GAT = ATTENTION | LOOPS | {"negative_slope": (0.2, 0.0, 1.5), "residual": EITHER}
GAT |= {"fill_value": ("mean", "max", 0.5)}
GIN = ANY | {"eps": (0.0, 0.3), "train_eps": EITHER}

CATALOGUE = {
    "GATConv": Entry(with_heads(nn.GATConv), with_edges, GAT, True, "graph_attention"),
    "GATv2Conv": Entry(
        with_heads(nn.GATv2Conv),
        with_edges,
        GAT | {"share_weights": EITHER},
        True,
        "graph_attention",
    ),
    "TransformerConv": Entry(
        with_heads(nn.TransformerConv),
        with_edges,
        ATTENTION | {"beta": EITHER, "root_weight": EITHER},
        True,
        "graph_attention",
    ),
    "HANConv": Entry(
        square(nn.HANConv, (["a", "b"], [RELATION])),
        han_arguments,
        DROPOUT | {"heads": (1, 2), "negative_slope": (0.2, 0.5)},
        True,
        "graph_attention",
    ),
    "AGNNConv": Entry(
        unsized(nn.AGNNConv),
        plain,
        FLOW | LOOPS | {"requires_grad": EITHER},
        operator="graph_attention",
    ),
    "GINEConv": Entry(
        with_mlp(nn.GINEConv),
        lambda g, layer: (g.x(), g.pairs(), g.edge_attr(g.width if layer.lin is None else 3)),
        GIN | {"edge_dim": (None, 3)},
        True,
        "gather_add_scatter",
    ),
    "CFConv": Entry(
        lambda width: models.schnet.CFConv(width, width, width, torch.nn.Linear(3, width), 5.0),
        lambda g, layer: (g.x(), g.pairs(), g.weight(), g.edge_attr(3)),
    ),
    "NeighborEmbedding": Entry(
        sized(models.visnet.NeighborEmbedding, 3, 5.0),
        lambda g, layer: (g.integers(9, g.sources), g.x(), g.pairs(), g.weight(), g.edge_attr(3)),
    ),
    "GINConv": Entry(with_mlp(nn.GINConv), plain, GIN, True),
    "SAGEConv": Entry(
        square(nn.SAGEConv),
        plain,
        ANY | BIAS | NORMALIZE | {"root_weight": EITHER, "project": EITHER},
        True,
    ),
    "MFConv": Entry(square(nn.MFConv), plain, ANY | BIAS | {"max_degree": (2, 10)}, True),
    "SignedConv": Entry(
        lambda width, first_aggr=True, **options: nn.SignedConv(
            width if first_aggr else width // 2, width, first_aggr, **options
        ),
        lambda g, layer: (g.x(), g.pairs(), g.pairs()),
        ANY | BIAS | {"first_aggr": EITHER},
        True,
    ),
    "RGCNConv": Entry(
        lambda width, split=(), **options: nn.RGCNConv(width, width, 2, **dict(split), **options),
        lambda g, layer: (g.x(), g.pairs(), g.integers(2, g.edges)),
        ANY | BIAS | {"root_weight": EITHER, "split": ({}, {"num_bases": 3}, {"num_blocks": 2})},
        True,
    ),
    "GCNConv": Entry(
        lambda width, **options: normalised(nn.GCNConv, width)(width, **options),
        weighted,
        ANY | BIAS | LOOPS | CACHED | NORMALIZE | {"improved": EITHER},
    ),
    "GraphConv": Entry(square(nn.GraphConv), weighted, ANY | BIAS, True),
    "SimpleConv": Entry(
        unsized(nn.SimpleConv), weighted, ANY | {"combine_root": (None, "sum", "cat")}, True
    ),
    "WLConvContinuous": Entry(unsized(nn.WLConvContinuous), weighted, FLOW, True),
    "LGConv": Entry(unsized(nn.LGConv), weighted, ANY | NORMALIZE),
    "APPNP": Entry(
        lambda width, K=3, **options: nn.APPNP(K, 0.1, **options),
        lambda g, layer: (g.x(), g.pairs(), g.weight_or_none() if layer.normalize else g.weight()),
        ANY | HOPS | DROPOUT | LOOPS | CACHED | NORMALIZE,
    ),
    "SGConv": Entry(square(nn.SGConv), weighted, ANY | HOPS | BIAS | LOOPS | CACHED),
    "SSGConv": Entry(square(nn.SSGConv, 0.1), weighted, ANY | HOPS | BIAS | LOOPS | CACHED),
    "TAGConv": Entry(square(nn.TAGConv), weighted, ANY | HOPS | BIAS | NORMALIZE),
    "GCN2Conv": Entry(  # which writes to the aggregated rows, so PyG's max has no gradient
        sized(nn.GCN2Conv, 0.1, 0.5, 2),
        lambda g, layer: (g.x(), g.x(), g.pairs(), g.weight_or_none()),
        FLOW | LOOPS | CACHED | NORMALIZE | {"aggr": ("sum", "mean"), "shared_weights": EITHER},
    ),
    "ChebConv": Entry(
        lambda width, K=3, **options: nn.ChebConv(width, width, K, **options),
        lambda g, layer: (*weighted(g, layer), None, g.choose([None, 2.0]) if g.edges else 2.0),
        ANY | BIAS | {"K": (2, 4), "normalization": ("sym", "rw", None)},
    ),
    "ARMAConv": Entry(
        square(nn.ARMAConv),
        weighted,
        ANY
        | BIAS
        | DROPOUT
        | {"num_stacks": (1, 3), "num_layers": (1, 2), "shared_weights": EITHER},
    ),
    "ClusterGCNConv": Entry(  # whose `diag_lambda` needs a self-loop at each node
        square(nn.ClusterGCNConv), plain, ANY | BIAS | {"diag_lambda": (0.0, 0.5)}
    ),
    "GatedGraphConv": Entry(sized(nn.GatedGraphConv, 2), weighted, ANY | BIAS),
    "MixHopConv": Entry(
        square(nn.MixHopConv), weighted, ANY | BIAS | LOOPS | {"powers": (None, [1, 3])}
    ),
    "PDNConv": Entry(
        square(nn.PDNConv, 3, 5),
        lambda g, layer: (g.x(), g.pairs(), g.edge_attr(3)),
        ANY | BIAS | LOOPS | NORMALIZE,
    ),
    "FAConv": Entry(
        sized(nn.FAConv),
        lambda g, layer: (g.x(), g.x(), g.pairs(), None if layer.normalize else g.weight()),
        ANY | DROPOUT | LOOPS | CACHED | NORMALIZE | {"eps": (0.0, 0.1)},
    ),
    "EGConv": Entry(
        lambda width, num_heads=2, num_bases=2, **options: nn.EGConv(
            width, width, num_heads=num_heads, num_bases=num_bases, **options
        ),
        plain,
        {"aggregators": (None, ["max"], ["symnorm", "sum", "mean", "min", "var", "std"])}
        | {"num_heads": (1, 2), "num_bases": (2, 3)}
        | (FLOW | BIAS | LOOPS | CACHED),
    ),
    "HypergraphConv": Entry(
        hypergraph,
        lambda g, layer: (g.x(), g.pairs(), None, g.x(), g.sources),
        HEADS | {"use_attention": EITHER, "attention_mode": ("node", "edge")},
    ),
    "LabelPropagation": Entry(
        unsized(models.LabelPropagation, 3, 0.9),
        lambda g, layer: (g.x(), g.pairs(), None, g.weight_or_none()),
    ),
    "SparseLinear": Entry(
        lambda width, nodes=13, **options: models.linkx.SparseLinear(nodes, width, **options),
        lambda g, layer: (g.pairs(), g.weight_or_none()),
        BIAS,
    ),
}

NO_BFLOAT16 = "NeighborEmbedding", "ClusterGCNConv"
"""PyG's own code makes float32 weights for these, and then fails in a linear map."""


def drawn_options(name, count):
    """Each value of each option comes up, in combinations that depend only on the name."""
    shuffler, columns = random.Random(name), {}
    for option, values in CATALOGUE[name].options.items():
        columns[option] = shuffler.sample([values[i % len(values)] for i in range(count)], count)
    return [{option: column[i] for option, column in columns.items()} for i in range(count)]
