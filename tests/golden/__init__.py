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


def cases(stem, share=slice(None), slow=lambda inputs: False):
    """Parametrises a test over a `share` of the file's cases that no quirk touches.

    The large ones are executed, as is every seventh. The rest are interpreted: compiled, they
    would repeat what `tests/ops` executes.
    """
    with np.load(FOLDER / f"{stem}.npz") as file:
        arrays = {key: torch.from_numpy(file[key]) for key in file}
    entries = [x for x in _manifest() if x["file"] == f"{stem}.npz" and x["quirk"] is None][share]
    assert entries
    params = []
    for number, entry in enumerate(entries):
        inputs, outputs = (
            {name: arrays[key] for name, key in entry[part].items()}
            for part in ("inputs", "outputs")
        )
        empty = any(x.numel() == 0 for x in (*inputs.values(), *outputs.values()))
        marks = [pytest.mark.may_launch_nothing] if empty else []
        if slow(inputs):
            marks.append(pytest.mark.thorough)
        elif number % 7 and "_large" not in entry["id"]:
            marks.append(pytest.mark.interpreted)
        case = Case(inputs, outputs, entry["attrs"])
        params.append(pytest.param(case, id=entry["id"], marks=marks))
    return pytest.mark.parametrize("case", params)


def assert_matches(actual, expected):
    """Exact, except that floats get the tolerance that README.md gives."""
    tolerance = {"rtol": 1e-5, "atol": 1e-6} if expected.is_floating_point() else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
