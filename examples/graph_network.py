"""Trains a GraphSAGE on citations, with PyG's message passing and then with tkernels'.

    python examples/graph_network.py cora.cites

The file has a pair of paper numbers on each line. Needs torch_geometric.
"""

import sys

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import scatter, to_undirected

from tkernels.compat.pyg import accelerate, restore

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
papers, citations = torch.tensor(np.loadtxt(sys.argv[1], int)).T.unique(return_inverse=True)
edges = to_undirected(citations)

# A task that needs the graph: which feature is the strongest among a paper's neighbours?
x = torch.randn(len(papers), 7)
labels = scatter(x[edges[0]], edges[1], dim_size=len(x)).argmax(1)

for switch in (restore, accelerate):
    torch.manual_seed(0)
    model = switch(GraphSAGE(7, 64, num_layers=2, out_channels=7))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(50):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x, edges), labels)
        loss.backward()
        optimizer.step()
    print(f"{'tkernels' if switch is accelerate else 'PyG'}: loss {loss.item():.3f}")
