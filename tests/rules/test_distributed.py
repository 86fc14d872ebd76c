import copy
import sys

import pytest
import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel

from tests.rules.cases import CASES, DEVICES, make

WORLD = 2


class Everything(torch.nn.Module):
    """A parameter before each float input of every operator that has a gradient."""

    def __init__(self):
        super().__init__()
        self.scales = torch.nn.ParameterList(torch.ones(()) for c in CASES if c.differentiable)

    def forward(self, rank):
        torch.manual_seed(rank)
        scales, loss = iter(self.scales), 0
        for case in CASES:
            scale = next(scales) if case.differentiable else 1
            inputs = make(case, 9 + rank, self.scales[0].device, gradients=False)
            result = case.run(*(x * scale if x.is_floating_point() else x for x in inputs))
            loss = loss + (result[0] if isinstance(result, tuple) else result).float().mean()
        return loss


def step(rank, folder, device):
    torch.set_num_threads(1)
    meeting = f"file://{folder}/meeting"
    distributed.init_process_group("gloo", meeting, world_size=WORLD, rank=rank)
    model = Everything().to(device)
    alone = copy.deepcopy(model)
    parallel = DistributedDataParallel(model)
    parallel(rank).backward()
    (sum(alone(each) for each in range(WORLD)) / WORLD).backward()
    shared, expected = (torch.stack([x.grad for x in m.parameters()]) for m in (model, alone))
    distributed.destroy_process_group()
    assert expected.count_nonzero() > len(expected) / 2
    torch.testing.assert_close(shared, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("device", DEVICES)
def test_two_processes_average_their_gradients(tmp_path, monkeypatch, device):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(step, (tmp_path, device), nprocs=WORLD)
