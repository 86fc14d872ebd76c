"""One description of a gradient, attached in each of the ways that torch needs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch


class Gradient(NamedTuple):
    """The two halves of an `autograd.Function`."""

    setup_context: Callable[[Any, tuple[Any, ...], Any], None]
    backward: Callable[..., tuple[Any, ...]]


def setup_context(save: Callable[..., None]) -> Callable[[Any, tuple[Any, ...], Any], None]:
    """torch's `setup_context`, from `save(ctx, output, *inputs)`, which can name each input."""
    return lambda ctx, inputs, output: save(ctx, output, *inputs)


def first_gradients(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    """What a backward returns: `grads` for the first inputs, and None for each further one."""
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def wanted_names(ctx: Any, names: Sequence[str]) -> str:
    """The argument that tells a backward operator which of the first inputs need a gradient."""
    return " ".join(
        [x for x, is_needed in zip(names, ctx.needs_input_grad, strict=False) if is_needed]
    )


def only_wanted(wanted: str, names: Sequence[str], gradients: Sequence[Any]) -> list[Any]:
    """Put None for each gradient that is not `wanted`.

    An operator cannot return None, so it has given an empty tensor there.
    """
    return [x if name in wanted.split() else None for name, x in zip(names, gradients, strict=True)]


def refused(message: str) -> Gradient:
    """A gradient that raises.

    A backward operator with no gradient at all would silently give second derivatives of 0.
    """

    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError(message)

    return Gradient(lambda ctx, inputs, output: None, backward)


def eager(name: str, run: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    """`run` as an `autograd.Function`, for plain autograd.

    It saves inside `forward`, since a separate `setup_context` costs more on each call.
    """

    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        gradient.setup_context(ctx, args, output)
        return output

    return _function(name, forward=forward, backward=gradient.backward)


def transformable(name: str, run: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    """`run` as an `autograd.Function` that `torch.func` can transform.

    It refuses forward mode, whose tangents a registered operator would drop silently.
    """

    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        fn = getattr(ctx, "fn", name)  # the public function, if one operator serves several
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
