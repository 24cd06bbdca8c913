"""CARAFE with mmcv's signatures and checkpoint keys."""

from typing import Any

import torch
from torch import Tensor, nn

from .._options import integer
from . import _stored
from ._ops.carafe import reassemble


def carafe(features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    """Upsamples (N, C, H, W) features with masks of (N, G*K*K, H*S, W*S). `group_size` is G, the number of groups."""
    return reassemble(features, masks, kernel_size, group_size, scale_factor, False)


def _positive(value: Any, name: str, odd: bool = False) -> int:
    number = integer(value, name)
    if number < 1 or (odd and number % 2 == 0):
        raise ValueError(f"{name} is {number}, but must be {'odd and ' if odd else ''}at least 1")
    return number


class _Versioned(nn.Module):
    """A pickle holds the public class and mmcv's attributes, and the version of that form."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tilefold_version": _stored.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        _stored.check_version(state.pop("_tilefold_version", 1))  # a subclass may make its own state
        super().__setstate__(state)


class CARAFE(_Versioned):
    """`carafe` as a module. It has no parameters."""

    def __init__(self, kernel_size: int, group_size: int, scale_factor: int) -> None:
        super().__init__()
        self.kernel_size = _positive(kernel_size, "kernel_size", odd=True)
        self.group_size = _positive(group_size, "group_size")
        self.scale_factor = _positive(scale_factor, "scale_factor")

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        return carafe(features, masks, self.kernel_size, self.group_size, self.scale_factor)


class CARAFEPack(_Versioned):
    """An upsampler that predicts its own masks.

    The pixel shuffle, the softmax and the reassembly run as one kernel, unless `kernel_normalizer` or
    `feature_reassemble` is overridden.
    """

    def __init__(
        self,
        channels: int,
        scale_factor: int,
        up_kernel: int = 5,
        up_group: int = 1,
        encoder_kernel: int = 3,
        encoder_dilation: int = 1,
        compressed_channels: int = 64,
    ) -> None:
        super().__init__()
        self.channels = _positive(channels, "channels")
        self.scale_factor = _positive(scale_factor, "scale_factor")
        self.up_kernel = _positive(up_kernel, "up_kernel", odd=True)
        self.up_group = _positive(up_group, "up_group")
        self.encoder_kernel = encoder_kernel
        self.encoder_dilation = encoder_dilation
        self.compressed_channels = compressed_channels
        if channels % up_group:
            raise ValueError(f"up_group is {up_group}, but must divide the {channels} channels")
        self.channel_compressor = nn.Conv2d(channels, compressed_channels, 1)
        self.content_encoder = nn.Conv2d(
            compressed_channels,
            up_group * (up_kernel * scale_factor) ** 2,
            encoder_kernel,
            padding=(encoder_kernel - 1) * encoder_dilation // 2,
            dilation=encoder_dilation,
        )
        self.init_weights()

    def init_weights(self) -> None:
        """The encoder starts near zero, so the layer starts as a box filter."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        nn.init.normal_(self.content_encoder.weight, std=0.001)

    def kernel_normalizer(self, mask: Tensor) -> Tensor:
        """From the encoder's logits to weights."""
        shuffled = torch.pixel_shuffle(mask, self.scale_factor)
        n, _, height, width = shuffled.shape
        windows = shuffled.reshape(n, shuffled.shape[1] // self.up_kernel**2, self.up_kernel**2, height, width)
        return windows.softmax(2, dtype=mask.dtype).flatten(1, 2).contiguous()

    def feature_reassemble(self, x: Tensor, mask: Tensor) -> Tensor:
        return carafe(x, mask, self.up_kernel, self.up_group, self.scale_factor)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.content_encoder(self.channel_compressor(x))
        if any(name in self.__dict__ or getattr(type(self), name) is not step for name, step in _STEPS):
            return self.feature_reassemble(x, self.kernel_normalizer(logits))
        return reassemble(x, logits, self.up_kernel, self.up_group, self.scale_factor, True)


_STEPS = tuple((name, getattr(CARAFEPack, name)) for name in ("kernel_normalizer", "feature_reassemble"))
