"""The matching rules as plain loops over one problem, written from the documentation."""

import math

import torch
from torchvision.ops import complete_box_iou


def _pairs(score, row_mask, col_mask):
    return {
        (row, col): value
        for row, values in enumerate(score.tolist())
        for col, value in enumerate(values)
        if (row_mask is None or row_mask[row])
        and (col_mask is None or col_mask[col])
        and not math.isnan(value)
    }


def _rounded(threshold, score):
    return threshold if score.dtype == torch.float64 else torch.tensor(threshold).float().item()


def _best_first(pairs):
    return sorted(pairs, key=lambda pair: (-pairs[pair], pair))


def _greedy(pairs, order="score"):
    col_to_row = {}
    for row, col in sorted(_best_first(pairs), key=lambda pair: order == "rows" and pair[0]):
        if col not in col_to_row and row not in col_to_row.values():
            col_to_row[col] = row
    return col_to_row


def _lookup(mapping, size):
    return torch.tensor([mapping.get(i, -1) for i in range(size)], dtype=torch.int64)


def _scores(pairs, col_to_row, score):
    values = [pairs.get((col_to_row.get(col), col), 0) for col in range(score.shape[1])]
    return torch.tensor(values, dtype=score.dtype)


def bipartite(score, min_score=1e-6, row_mask=None, col_mask=None, order="score"):
    pairs, floor = _pairs(score, row_mask, col_mask), _rounded(min_score, score)
    col_to_row = _greedy({pair: value for pair, value in pairs.items() if value >= floor}, order)
    row_to_col = {row: col for col, row in col_to_row.items()}
    rows, cols = score.shape
    return _lookup(row_to_col, rows), _lookup(col_to_row, cols), _scores(pairs, col_to_row, score)


def argmax(score, high, low, force="none", force_above=0.0, row_mask=None, col_mask=None):
    pairs = _pairs(score, row_mask, col_mask)
    high, low, force_above = (_rounded(each, score) for each in (high, low, force_above))
    strong = {pair: value for pair, value in pairs.items() if value > force_above}
    best_row, best_col = {}, {}
    for row, col in _best_first(pairs):
        best_row.setdefault(col, row)
    for row, col in _best_first(strong):
        best_col.setdefault(row, col)
    forced = {
        "none": {},
        "ties": {
            col: best_row[col]
            for (row, col), value in strong.items()
            if value == pairs[row, best_col[row]]
        },
        "best": {col: row for row, col in sorted(best_col.items())},
        "bipartite": _greedy(strong),
    }[force]
    indices = {
        col: row if pairs[row, col] >= high else -2 if pairs[row, col] >= low else -1
        for col, row in best_row.items()
    }
    masked = {} if col_mask is None else {col: -2 for col, real in enumerate(col_mask) if not real}
    return _lookup(indices | forced | masked, score.shape[1]), _scores(
        pairs, best_row | forced, score
    )


def stack(results):
    return tuple(torch.stack(each) for each in zip(*results, strict=True))


def _axes(boxes):
    """Of "cxcywha" boxes: the directions of the width and the height, as columns."""
    cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def _probiou(a, b):
    """By the Bhattacharyya distance of two Gaussians, with matrices."""
    a, b = a[:, None], b[None]
    one, other = (_axes(x) @ (x[..., 2:4] ** 2 / 12).diag_embed() @ _axes(x).mT for x in (a, b))
    mean, gap = (one + other) / 2, (a - b)[..., :2, None]
    distance = (gap.mT @ torch.linalg.inv_ex(mean).inverse @ gap)[..., 0, 0] / 8
    distance += (mean.det() / (one.det() * other.det()).sqrt()).log() / 2
    affinity = (-distance).exp().clamp(max=1)
    return affinity / (1 + (1 - affinity).sqrt())


def task_aligned(
    gt, labels, points, boxes, scores, topk=10, alpha=0.5, beta=6.0, min_side=0.0, topk2=None
):
    """Boxes are "xyxy" or "cxcywha"."""

    def holds(box, point):
        if len(box) == 5:
            return (((point - box[:2]) @ _axes(box)).abs() <= box[2:4].clamp(min_side) / 2).all()
        centre, sides = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]).clamp(min=min_side)
        return ((point - centre).abs() < sides / 2).all()

    def best(g, own, count):
        return sorted((a for a in own if metric[g, a] > 0), key=lambda a: -metric[g, a])[:count]

    overlap = _probiou if gt.shape[1] == 5 else complete_box_iou
    iou = overlap(gt.double(), boxes.double()).nan_to_num(0).clamp(min=0)
    metric = (scores.double().T[labels.long()] ** alpha * iou**beta).nan_to_num(0)
    candidates = [[a for a, point in enumerate(points) if holds(box, point)] for box in gt]
    picked_by = {}
    for g, own in enumerate(candidates):
        for a in best(g, own, topk):
            picked_by.setdefault(a, []).append(g)
    box_of = {}
    for a, pickers in picked_by.items():
        rivals = [g for g, own in enumerate(candidates) if a in own]
        box_of[a] = max(rivals, key=lambda g: iou[g, a]) if len(pickers) > 1 else pickers[0]
    if topk2 is not None:
        owned = [sorted(a for a in box_of if box_of[a] == g) for g in range(len(gt))]
        box_of = {a: g for g, own in enumerate(owned) for a in best(g, own, topk2)}
    targets = torch.zeros(len(points), dtype=torch.float64)
    for a, g in box_of.items():
        own = [b for b in box_of if box_of[b] == g]
        targets[a] = metric[g, a] * iou[g, own].max() / (metric[g, own].max() + 1e-9)
    return _lookup(box_of, len(points)), targets
