"""Small calls of the public functions: some to tune, and a module to export."""

import torch

import tkernels


def _boxes(*shape):
    return torch.randint(1, 60, (*shape, 2, 2)).cumsum(-2).flatten(-2).float()


def reach_every_space():
    """The stored cache and shapes file hold these sizes, so they must not change."""
    gt, anchors, scores = _boxes(3), _boxes(64), torch.rand(3, 8)
    tkernels.box_iou(gt, anchors)
    tkernels.box_iou_loss(_boxes(3).requires_grad_(), gt).sum().backward()
    tkernels.assign_boxes(gt, anchors[:8], force="bipartite")
    tkernels.nms(gt, torch.rand(3), 0.5)
    tkernels.bipartite_match(scores)
    tkernels.argmax_match(scores)
    tkernels.linear_assignment(scores)
    tkernels.scatter(scores, torch.tensor([1, 0, 1]), dim_size=2)
    tkernels.segment_csr(scores, torch.tensor([0, 1, 3]))
    tkernels.add(scores, scores)
    tkernels.add(torch.rand(5, 3), torch.rand(3))
    tkernels.add(torch.rand(2, 128), torch.rand(128))
    tkernels.add(torch.rand(32, 32), torch.rand(32, 32).T)


class EveryOperator(torch.nn.Module):
    """Returns each kind of named tuple too: a saved program holds the names of their types."""

    @staticmethod
    def inputs():
        return _boxes(3), _boxes(6), torch.randint(1, 17, (4, 6)) / 4, torch.tensor([2, 0, 2, 1])

    def forward(self, gt, anchors, x, index):
        ops, levels = torch.ops.tkernels, x.to(torch.uint8)
        product = torch.empty_like(x)
        # While they are traced, the elementwise functions may become torch's own.
        ops.binary_out(product, x, x, None, None, "mul")
        return (
            tkernels.box_iou(gt, anchors, mode="giou"),
            tkernels.box_iou_loss(gt, anchors[:3]),
            tkernels.assign_boxes(gt, anchors, 0.5, 0.3, force="best"),
            tkernels.nms(anchors, x[0], 0.2),
            tkernels.bipartite_match(x),
            tkernels.argmax_match(x, 3.0, 2.0),
            tkernels.linear_assignment(x),
            tkernels.scatter(x, index, 0, 3, "mean"),
            tkernels.scatter(x, index, into=x[:3].clone()),
            tkernels.scatter_max(x, index, 0, 3),
            tkernels.scatter_softmax(x, index, 0, 3),
            tkernels.scatter_nd(x, index[:, None], x, "max"),
            tkernels.scatter_nd_(x.clone(), index[:, None], x, "add"),
            tkernels.segment_csr(x, torch.arange(3) * 2),
            ops.quantized_compare(levels, levels[0], 1, 2**30, 0, 0, 2**30, 0, "ge", torch.bool),
            ops.arithmetic(x, x[0], None, None, "sub", None),
            ops.predicate(x, None, 2.0, None, "gt", None),
            product,
        )


if __name__ == "__main__":
    reach_every_space()
