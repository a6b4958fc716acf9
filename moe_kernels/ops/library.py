"""Loads the extension, and turns Python functions over its kernels into the public `torch.ops.moe_kernels`.

The extension's operators start with an underscore: they run a kernel and know nothing of autograd. A public operator
is a composite that applies autocast and then calls one, through an `autograd.Function` if a gradient is needed. That
costs a fraction of what `register_autograd` does, and `torch.compile` traces through it.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

try:
    torch.ops.load_library(str(Path(__file__).parents[1] / "libmoe_kernels.so"))
except OSError as error:
    raise ImportError(
        f"moe_kernels cannot load its compiled library: {error.__cause__ or error}. It needs torch 2.10 or later "
        f"(this is {torch.__version__}), and the CUDA runtime that it was built with, if any. Build it for this "
        "machine with `pip install -e .` in a clone."
    ) from error
_library = torch.library.Library("moe_kernels", "FRAGMENT")

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(name: str) -> Callable[..., Any]:
    """The extension's operator `_name`."""
    return getattr(torch.ops.moe_kernels, f"_{name}").default


def fake(name: str) -> Callable[[Function], Function]:
    """Registers the shapes of the outputs of `kernel(name)`."""

    def register(shapes: Function) -> Function:
        # One meta tensor among real ones also leads here, and would get an output that no kernel has written.
        def on_one_device(*args: Any) -> Any:
            devices = {str(value.device) for value in args if isinstance(value, Tensor)}
            if len(devices) > 1:
                raise RuntimeError(f"{name}: all tensors must be on one device, got {' and '.join(sorted(devices))}")
            return shapes(*args)

        torch.library.register_fake(f"moe_kernels::_{name}", on_one_device, lib=_library)
        return shapes

    return register


def operator(name: str, reference: Callable[..., Any]) -> Callable[[Function], Function]:
    """Publishes a function as `torch.ops.moe_kernels.<name>`, with the schema that its annotations give.

    `reference` takes the same arguments, and serves the devices that have no kernels. The decorated function skips the
    dispatcher in eager mode, so wrappers call it and not the operator.
    """

    def publish(function: Function) -> Function:
        def implementation(args: tuple, kwargs: dict[str, Any]) -> Callable[..., Any]:
            first = args[0] if args else next(value for value in kwargs.values() if isinstance(value, Tensor))
            return function if first.is_cuda or first.is_cpu or first.is_meta else reference

        def on_any_device(*args: Any, **kwargs: Any) -> Any:
            return implementation(args, kwargs)(*args, **kwargs)

        _library.define(name + torch.library.infer_schema(function, mutates_args=()))
        _library.impl(name, on_any_device, "CompositeImplicitAutograd")
        published = getattr(torch.ops.moe_kernels, name).default

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (published if torch.compiler.is_compiling() else implementation(args, kwargs))(*args, **kwargs)

        return cast(Function, call)

    return publish


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether to go through an `autograd.Function`. That refuses forward-mode tangents, which a kernel drops."""
    if forward_ad._current_level >= 0:
        return True
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
