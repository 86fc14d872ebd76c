"""Generated files with the names, formats and structure of the real data in ../shared/data."""

import json
from pathlib import Path

import numpy as np
import torch

REAL = Path(__file__).parents[2] / "shared" / "data"


def citations(path, device):
    """Both directions of each edge, and a loop at each paper."""
    papers = torch.tensor([int(word) for word in path.read_text().split()])
    ids, edges = papers.view(-1, 2).T.unique(return_inverse=True)
    loops = torch.arange(len(ids)).expand(2, -1)
    return torch.cat([edges, edges.flip(0), loops], 1).unique(dim=1).to(device), len(ids)


def generate(folder):
    rng = np.random.default_rng(0)
    coco = _annotations(rng)
    (folder / "coco_boxes.json").write_text(json.dumps(coco))
    (folder / "coco_results.json").write_text(json.dumps(_detections(rng, coco["annotations"])))
    np.savetxt(folder / "mot_eth_bahnhof_det.txt", _pedestrians(rng), "%g", ",")
    np.savetxt(folder / "cora.cites", _citing_pairs(rng), "%d", "\t")
    return folder


def _annotations(rng):
    """64 images, most with a few objects and some crowded, of sizes from a speck to the picture."""
    images, annotations = [], []
    for image in range(64):
        size = rng.permutation([640, int(rng.integers(360, 641))])
        images.append({"id": 7 * image, "width": int(size[0]), "height": int(size[1])})
        for _ in range(min(rng.geometric(1 / 7), 40)):
            sides = size * np.minimum(0.02 * 45 ** rng.random() * rng.uniform(0.6, 1.4, 2), 1)
            bbox = np.concatenate([rng.random(2) * (size - sides), sides]).round(2).tolist()
            category = int(min(rng.geometric(0.2), 90))
            annotations.append({"image_id": 7 * image, "category_id": category, "bbox": bbox})
    categories = [{"id": n, "name": f"class {n}"} for n in range(1, 91)]
    return {"images": images, "annotations": annotations, "categories": categories}


def _detections(rng, annotations):
    """From none to three near each object, with distinct scores."""
    found = [each for each in annotations for _ in range(rng.integers(4))]
    scores = (1 + rng.permutation(len(found))) / len(found)
    return [
        {**each, "bbox": (each["bbox"] * rng.uniform(0.9, 1.1, 4)).tolist(), "score": score}
        for each, score in zip(found, scores.tolist(), strict=True)
    ]


def _pedestrians(rng, frames=200):
    """People who cross the picture, and are missed in a tenth of their frames."""
    rows = []
    for start in rng.integers(-30, frames, 40):
        box, step = rng.uniform([0, 150, 30, 80], [600, 220, 70, 170]), rng.normal(0, 1.5)
        for frame in range(max(start, 1), min(start + 40, frames)):
            if rng.random() < 0.9:
                seen = np.add(box, [step * (frame - start), 0, 0, 0]) + rng.normal(0, 1, 4)
                rows.append([frame, -1, *seen, rng.uniform(0.5, 1), -1, -1, -1])
    return sorted(rows)


def _citing_pairs(rng, papers=900):
    """(cited, citing), grouped by the first. A few papers get most of the citations."""
    ids = rng.permutation(50 * papers)[:papers]
    cited = np.sort((rng.random(2 * papers) ** 3 * papers).astype(int))
    return np.stack([ids[cited], ids[rng.integers(papers, size=len(cited))]], 1)
