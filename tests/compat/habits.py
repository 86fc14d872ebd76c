"""What users pass to a detector, and what they do to one."""

import inspect
import io

import torch

EMPTY_BOXES = [(0, 4), (0,)]  # the second is `torch.tensor([])`
PLACES = [(0, 5, 3), (4, 0, 6), (7, 2, 0), (0, 0, 0)]  # how many objects each image has


def awkward_boxes(count):
    """Corners within the unit square. Sides run from a 300th to most of it, each on its own."""
    sides = 0.9 * 300 ** -torch.rand(count, 2)
    sides[::3] = 0.2 + torch.rand_like(sides[::3]) / 2  # some are ordinary
    low = torch.rand(count, 2) * (1 - sides)
    return torch.cat([low, low + sides], 1)


def centred(corners):
    low, high = corners.chunk(2, 1)
    return torch.cat([(low + high) / 2, high - low], 1)


def reloaded(model):
    """From a checkpoint, which must not name tkernels."""
    torch.save(model, file := io.BytesIO())
    assert b"tkernels" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def edit_source(monkeypatch, module, name, old, new):
    """Define a module's class again, as if its file had been edited."""
    source = inspect.getsource(getattr(module, name))
    assert old in source
    monkeypatch.setattr(module, name, None)  # so that the stock class comes back
    exec(source.replace(old, new), vars(module))
