"""The matching inside mAP, against pycocotools."""

import json

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import tkernels

pytest.importorskip("pycocotools")

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def column(images, name, dtype, empty=()):
    rows = [torch.tensor([x[name] for x in own], dtype=dtype).view(-1, *empty) for own in images]
    return pad_sequence(rows, batch_first=True)


@pytest.mark.parametrize("by_class", [True, False])
def test_detections_take_the_same_objects_at_every_threshold(backend, data, by_class):
    truth = COCO()
    truth.dataset = {"info": {}, **json.loads((data / "coco_boxes.json").read_text())}
    for number, each in enumerate(truth.dataset["annotations"], 1):
        each.update(id=number, iscrowd=0, area=each["bbox"][2] * each["bbox"][3])
    truth.createIndex()
    results = truth.loadRes(json.loads((data / "coco_results.json").read_text()))
    oracle = COCOeval(truth, results, "bbox")
    oracle.params.areaRng, oracle.params.useCats = oracle.params.areaRng[:1], by_class
    oracle.evaluate()
    expected = {
        detection: taken.tolist()
        for group in filter(None, oracle.evalImgs)
        for detection, taken in zip(group["dtIds"], group["dtMatches"].T, strict=True)
    }

    # pycocotools sorts by class first, and among equal overlaps takes the last object.
    objects = [sorted(truth.imgToAnns[i], key=lambda x: x["category_id"])[::-1] for i in truth.imgs]
    found = [
        sorted(results.imgToAnns[i], key=lambda x: (-x["score"], x["category_id"]))
        for i in truth.imgs
    ]
    ids, object_ids = (column(x, "id", torch.int64) for x in (found, objects))
    boxes = [column(x, "bbox", torch.float64, (4,)) for x in (found, objects)]
    iou = backend(tkernels.box_iou, *boxes, "xywh")
    if by_class:
        guessed, true = (column(x, "category_id", torch.int64) for x in (found, objects))
        iou *= guessed[:, :, None] == true[:, None]
    taken = []
    for threshold in oracle.params.iouThrs:
        cols = backend(tkernels.bipartite_match, iou, threshold, order="rows").row_to_col
        taken.append(object_ids.gather(1, cols.clamp(min=0)) * (cols >= 0))
    actual = zip(ids[ids > 0].tolist(), torch.stack(taken, -1)[ids > 0].tolist(), strict=True)
    assert dict(actual) == expected
    assert sum(each[0] > 0 for each in expected.values()) > 100
