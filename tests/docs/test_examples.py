"""The programs in examples/ run, and print what they are meant to show."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[2] / "examples"
SAME_LOSS = r"accelerate: ([\d.]+)\nrestore: \1\n"
EXAMPLES = {
    "detr": (["transformers", "timm"], SAME_LOSS),
    "graph_network": (["torch_geometric"], r"PyG: loss (0\.\d+)\ntkernels: loss \1\n"),
    "own_graph_layer": (["torch_geometric"], r"Convolution: the same\nAttention: the same\n"),
    "own_kernel": (
        ["triton"],
        r"right: True\ntranspose_kernel\[4, 3\] .*\nload out of bounds.*x_ptr",
    ),
    "torchvision_detector": ([], r"'classification': [\d.]+}\ndetections: \[\d{2,3}, \d{2,3}\]"),
    "tracker": ([], r"\d{4} detections in \d+ frames make \d{2,3} tracks"),
    "tuning": ([], r"(?s)from the heuristic.*from the cache"),
    "yolo": (["ultralytics"], SAME_LOSS),
}


def test_none_is_left_out():
    assert sorted(EXAMPLES) == sorted(each.stem for each in FOLDER.glob("*.py"))


@pytest.mark.thorough
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.usefixtures("any_size")
def test_it_runs(name, generated, tmp_path, monkeypatch, capsys):
    needs, printed = EXAMPLES[name]
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path))
    for module in needs:
        pytest.importorskip(module)
    file = "cora.cites" if name == "graph_network" else "mot_eth_bahnhof_det.txt"
    monkeypatch.setattr(sys, "argv", [name, str(generated / file)])
    try:
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    except OSError as error:
        if name != "detr":
            raise
        pytest.skip(f"needs the model: {error}")
    finally:
        torch.set_default_device(None)
    assert re.search(printed, capsys.readouterr().out)
