"""One description of a gradient, attached in each of the ways that torch needs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch


class Gradient(NamedTuple):
    """The two halves of an `autograd.Function`."""

    setup_context: Callable[[Any, tuple[Any, ...], Any], None]
    backward: Callable[..., tuple[Any, ...]]


def setup_context(save: Callable[..., None]) -> Callable[[Any, tuple[Any, ...], Any], None]:
    """Lets it be written as `save(ctx, output, *inputs)`, with a name for each input."""
    return lambda ctx, inputs, output: save(ctx, output, *inputs)


def first_gradients(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    """What a backward returns: these, and None for each further input."""
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def wanted_names(ctx: Any, names: Sequence[str]) -> str:
    """The argument that tells a backward operator which of the first inputs need a gradient."""
    return " ".join(
        [x for x, is_needed in zip(names, ctx.needs_input_grad, strict=False) if is_needed]
    )


def only_wanted(wanted: str, names: Sequence[str], gradients: Sequence[Any]) -> list[Any]:
    """An operator cannot return None, so it gives an empty tensor for each of the others."""
    return [x if name in wanted.split() else None for name, x in zip(names, gradients, strict=True)]


def refused(message: str) -> Gradient:
    """For a backward operator: without a gradient of its own, second derivatives would be 0."""

    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError(message)

    return Gradient(lambda ctx, inputs, output: None, backward)


def eager(name: str, run: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    """For plain autograd. A Function with a separate `setup_context` costs more on each call."""

    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        gradient.setup_context(ctx, args, output)
        return output

    return _function(name, forward=forward, backward=gradient.backward)


def transformable(name: str, run: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    """For `torch.func`, and to refuse the tangents that a registered operator drops silently."""

    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        fn = getattr(ctx, "fn", name)  # where an operator serves several functions
        raise NotImplementedError(f"{fn}: forward-mode differentiation is not supported")

    return _function(
        name,
        forward=lambda *args: run(*args),
        setup_context=gradient.setup_context,
        backward=gradient.backward,
        jvp=jvp,
    )


def _function(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    members: dict[str, Any] = {key: staticmethod(method) for key, method in methods.items()}
    members["generate_vmap_rule"] = "setup_context" in methods
    title = name.title().replace("_", "")
    function: Any = type(title, (torch.autograd.Function,), members)
    return function.apply
