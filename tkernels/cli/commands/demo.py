"""Assign training targets for SSD300's 8,732 default boxes, and check them against the reference.

Runs on the GPU if there is one, and otherwise runs the same kernels in Triton's interpreter.
With --compiled their compiled code runs on the CPU, and its work is counted.
"""

import argparse
import importlib.util
from pathlib import Path

import torch

from tkernels.cli import Backend, CommandError, add_compiled_flag, kernel_backend
from tkernels.cli.demo import scenes as inputs
from tkernels.cli.demo.targets import THRESHOLD, Targets, assign_in_batches
from tkernels.inputs.anchors import ssd300

_CLASSES_SHOWN = 10
_FEW_IMAGES, _MANY_IMAGES = 8, 1024
_WORK = {
    "instructions": "instructions",
    "longest": "longest path",
    "sectors_read": "sectors read",
    "sectors_written": "written",
    "atomics": "atomics",
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "annotations",
        nargs="?",
        type=Path,
        metavar="ANNOTATIONS.json",
        help="a COCO annotation file of up to 1 GiB; without one, scenes are generated",
    )
    parser.add_argument(
        "--images",
        type=_positive,
        metavar="N",
        help=f"how many images; the default is {_FEW_IMAGES}, but on a GPU or with --compiled "
        f"it is all of a file's, up to {_MANY_IMAGES:,}",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE.png", help="draw one image's boxes and matched anchors"
    )
    add_compiled_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot is not None:
        _check_plot(args.plot)
    anchors = ssd300()
    with kernel_backend(args.compiled) as backend:
        if args.annotations is None:
            scenes = inputs.generate(args.images or _FEW_IMAGES)
        else:
            default = _MANY_IMAGES if backend.is_fast else _FEW_IMAGES
            scenes = inputs.read_coco(args.annotations, args.images or default)
        n_classes = len(scenes.class_names)
        where = backend.description or "the CPU path, since Triton is not installed"
        _report_input(scenes, len(anchors), where)
        targets = assign_in_batches(scenes.images, anchors.to(backend.device), n_classes)
    if backend.description is not None:
        reference = assign_in_batches(scenes.images, anchors, n_classes)
        pairs = zip(Targets._fields, targets, reference, strict=True)
        if wrong := [name for name, ours, theirs in pairs if not torch.equal(ours, theirs)]:
            raise CommandError(f"the kernels and the reference path disagree on {', '.join(wrong)}")
        print("check      identical to the reference path")
    _report_targets(scenes, targets)
    if backend.runs:
        _report_work(backend)
    if args.plot is not None:
        from tkernels.cli.demo.plot import draw

        try:
            draw(args.plot, scenes, anchors, targets)
        except OSError as error:
            raise CommandError(f"{args.plot}: {error.strerror}") from error
        print(f"\nwrote {args.plot}")
    return 0


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"--plot must name a .png, .svg or .pdf file, got {path}")
    if not path.parent.is_dir():
        raise CommandError(f"{path.parent}: no such folder")


def _report_input(scenes: inputs.Scenes, n_anchors: int, backend: str) -> None:
    counts = [len(image.boxes) for image in scenes.images]
    images = f"{len(counts)} of {scenes.available} images ({counts.count(0)} empty)"
    print(f"input      {scenes.source}: {images}, {sum(counts)} boxes")
    if scenes.left_out:
        print("left out   " + ", ".join(f"{n} {why}" for why, n in sorted(scenes.left_out.items())))
    print(f"anchors    {n_anchors:,} SSD300 default boxes")
    print(f"running on {backend}", flush=True)


def _report_targets(scenes: inputs.Scenes, targets: Targets) -> None:
    matched, positives = targets.best_anchors >= 0, int(targets.positives.sum())
    print(f"\n{int(matched.sum())} of {len(matched)} boxes have an anchor of their own", end="")
    if matched.any():
        ious = targets.best_ious[matched]
        print(
            f": mean IoU {ious.mean():.3f}, {int((ious < THRESHOLD).sum())} below {THRESHOLD}",
            end="",
        )
    print(f"\n{positives:,} of {targets.labels.numel():,} anchors are positive")
    classes = zip(targets.positives.tolist(), scenes.class_names, strict=True)
    ranked = sorted(((n, name) for n, name in classes if n), key=lambda each: (-each[0], each[1]))
    for n, name in ranked[:_CLASSES_SHOWN]:
        print(f"{n:8,}  {name if name.isprintable() else ascii(name)}")
    if rest := ranked[_CLASSES_SHOWN:]:
        print(f"{sum(n for n, _ in rest):8,}  in {len(rest)} more classes")


def _report_work(backend: Backend) -> None:
    groups = {
        name: [run for run in backend.runs if run.name == name]
        for name in dict.fromkeys(run.name for run in backend.runs)
    }
    print("\nWork done, in PTX instructions issued by warps and 32-byte sectors. It is not a time.")
    print(f"{'':<20}{'launches':>9}", *(f"{title:>13}" for title in _WORK.values()))
    for name, runs in {**groups, "all": backend.runs}.items():
        totals = (sum(getattr(run, count) for run in runs) for count in _WORK)
        print(f"{name:<20}{len(runs):>9,}", *(f"{total:>13,}" for total in totals))
