"""A CARAFE layer's tensors, and its forward pass by tilefold and by PyTorch's unfold form."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tilefold

from .operands import arranged, check
from .results import Row
from .suite import CarafeLayer, Config

UNFOLD = "PyTorch unfold"


def unfold_form(layer: CarafeLayer, x: Tensor, mask: Tensor) -> Tensor:
    """CARAFE as it is written without a kernel of its own: unfold, upsample the windows, multiply and sum."""
    n, channels, height, width = layer.y
    windows = torch.nn.functional.unfold(x, layer.kernel_size, padding=layer.kernel_size // 2)
    windows = torch.nn.functional.interpolate(windows.view(n, -1, *layer.x[2:]), (height, width))
    windows = windows.view(n, layer.groups, channels // layer.groups, -1, height, width)
    return (windows * mask.reshape(n, layer.groups, 1, -1, height, width)).sum(3).flatten(1, 2)


def calls_on(layer: CarafeLayer, config: Config, device: str, seed: int) -> tuple[Callable[[], Tensor], Tensor, Tensor]:
    """tilefold's call on seeded tensors, and those tensors."""
    generator = torch.Generator(device).manual_seed(seed)
    x, mask = (
        arranged(
            torch.randn(shape, generator=generator, device=device).to(getattr(torch, config.dtype)),
            config.channels_last,
        )
        for shape in (layer.x, layer.mask)
    )
    return partial(tilefold.carafe, x, mask, layer.kernel_size, layer.groups, layer.scale_factor), x, mask


def checked_calls(
    layer: CarafeLayer, config: Config, device: str, row: Row
) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    """tilefold's call and the unfold form, which takes channels-first."""
    ours, x, mask = calls_on(layer, config, device, 0)
    row.error = check(ours(), unfold_form(layer, x.float(), mask.float()), config.bound)
    return ours, partial(unfold_form, layer, x.contiguous(), mask.contiguous())
