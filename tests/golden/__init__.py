"""Cases computed by real runtimes. README.md describes the files."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

FOLDER = Path(__file__).parent


class Case(NamedTuple):
    inputs: dict
    outputs: dict
    attrs: dict


@functools.cache
def _manifest():
    return json.loads((FOLDER / "manifest.json").read_text())["cases"]


def cases(*stems, slow=lambda inputs: False):
    """Parametrises a test over the cases of these files that no quirk touches."""
    params = []
    for stem in stems:
        with np.load(FOLDER / f"{stem}.npz") as file:
            arrays = {key: torch.from_numpy(file[key]) for key in file}
        for entry in _manifest():
            if entry["file"] == f"{stem}.npz" and entry["quirk"] is None:
                inputs, outputs = (
                    {name: arrays[key] for name, key in entry[part].items()}
                    for part in ("inputs", "outputs")
                )
                empty = any(x.numel() == 0 for x in (*inputs.values(), *outputs.values()))
                marks = [pytest.mark.may_launch_nothing] if empty else []
                marks += [pytest.mark.thorough] if slow(inputs) else []
                params.append(
                    pytest.param(Case(inputs, outputs, entry["attrs"]), id=entry["id"], marks=marks)
                )
    assert params
    return pytest.mark.parametrize("case", params)


def assert_matches(actual, expected):
    """Exact, except that floats get the tolerance that README.md gives."""
    tolerance = {"rtol": 1e-5, "atol": 1e-6} if expected.is_floating_point() else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
