"""Aligned overlap for autograd to differentiate, also where torchvision's divides by zero."""

import math

import torch

EPS = 1e-7


def _ratio(x, y):
    return x / torch.where(y == 0, math.inf, y)


def _sides(low, high):
    return (high - low).relu()  # not clamp, whose gradient at 0 varies by version


def _area(low, high):
    return torch.mul(*_sides(low, high).unbind(-1))


def _angle(low, high):
    width, height = (high - low).unbind(-1)
    sign, point = torch.where(height < 0, -1, 1), (width == 0) & (height == 0)
    return torch.atan2(torch.where(point, 0, width * sign), torch.where(point, 1, height * sign))


def overlap(a, b, mode):
    a, b = a.chunk(2, -1), b.chunk(2, -1)
    common = _area(a[0].maximum(b[0]), a[1].minimum(b[1]))
    hull = a[0].minimum(b[0]), a[1].maximum(b[1])
    union = _area(*a) + _area(*b) - common
    iou = _ratio(common, union)
    gap = (sum(a) - sum(b)) / 2
    diou = iou - _ratio(gap.square().sum(-1), _sides(*hull).square().sum(-1) + EPS)
    aspect = 4 / math.pi**2 * (_angle(*a) - _angle(*b)) ** 2
    return {
        "iof": _ratio(common, _area(*a)),
        "iou": iou,
        "giou": iou - _ratio(_area(*hull) - union, _area(*hull)),
        "diou": diou,
        "ciou": diou - _ratio(aspect, 1 - iou + aspect + EPS).detach() * aspect,
    }[mode]
