"""Models as their own libraries define them, with random weights, and the calls that they are timed on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]


class Real(NamedTuple):
    """`shapes` are the inputs on a GPU, on a CPU, and where the host is the limit."""

    build: Callable[[], nn.Module]
    dtype: torch.dtype
    shapes: tuple[Shape, Shape, Shape]
    call: Callable[[Any, Tensor], Tensor] = lambda model, x: model(x)


def _made(module: str, name: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Each library is imported only if its model is asked for."""
    return lambda: getattr(__import__(module, fromlist=[name]), name)(*args, **kwargs)


def _configured(module: str, name: str, config: str) -> Callable[[], nn.Module]:
    return lambda: _made(module, name, _made("transformers", config)())()


def _decode(model: Any, x: Tensor) -> Tensor:
    return model.decode(x).sample


_FLUX = _made(
    "diffusers",
    "AutoencoderKL",
    latent_channels=16,
    block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
)
_FP16, _BF16 = torch.float16, torch.bfloat16

DECODERS = {
    "flux_vae": Real(_FLUX, _BF16, ((1, 16, 128, 128), (1, 16, 24, 24), (1, 16, 8, 8)), _decode),
    "wan_vae": Real(
        _made("diffusers", "AutoencoderKLWan"),
        _BF16,
        ((1, 16, 4, 60, 104), (1, 16, 2, 8, 12), (1, 16, 2, 4, 4)),
        _decode,
    ),
    "hunyuan_vae": Real(
        _made("diffusers", "AutoencoderKLHunyuanVideo"),
        _BF16,
        ((1, 16, 4, 32, 32), (1, 16, 2, 8, 8), (1, 16, 1, 4, 4)),
        _decode,
    ),
    "ltx_vae": Real(
        _made("diffusers", "AutoencoderKLLTXVideo"),
        _BF16,
        ((1, 128, 7, 16, 24), (1, 128, 2, 3, 4), (1, 128, 1, 2, 2)),
        _decode,
    ),
    "taesd": Real(
        _made("diffusers", "AutoencoderTiny"), _FP16, ((4, 4, 128, 128), (1, 4, 48, 48), (1, 4, 16, 16)), _decode
    ),
    "dac": Real(
        _configured("transformers", "DacModel", "DacConfig"),
        _FP16,
        ((4, 1024, 860), (1, 1024, 86), (1, 1024, 86)),
        lambda model, x: model.decoder(x),
    ),
    "mimi": Real(
        _configured("transformers.models.mimi.modeling_mimi", "MimiDecoder", "MimiConfig"),
        _FP16,
        ((16, 512, 250), (1, 512, 250), (1, 512, 25)),
    ),
    "hifigan": Real(
        _configured("transformers", "SpeechT5HifiGan", "SpeechT5HifiGanConfig"),
        _FP16,
        ((8, 800, 80), (1, 250, 80), (1, 63, 80)),
    ),
    "segresnet": Real(
        _made("monai.networks.nets", "SegResNet", init_filters=32, in_channels=4, out_channels=3),
        _FP16,
        ((1, 4, 160, 160, 128), (1, 4, 64, 64, 48), (1, 4, 32, 32, 32)),
    ),
}

_IMAGES = ((64, 3, 224, 224), (4, 3, 224, 224), (1, 3, 224, 224))

OTHERS = {
    "resnet50": Real(_made("torchvision.models", "resnet50"), _FP16, _IMAGES),
    "densenet121": Real(_made("torchvision.models", "densenet121"), _FP16, _IMAGES),
    "efficientnet": Real(_made("timm", "create_model", "efficientnet_b0"), _FP16, _IMAGES),
    "nfnet": Real(_made("timm", "create_model", "nfnet_l0"), _FP16, _IMAGES),
    "ddpm_unet": Real(
        _made("diffusers", "UNet2DModel"),
        _FP16,
        ((8, 3, 128, 128), (1, 3, 32, 32), (1, 3, 32, 32)),
        lambda model, x: model(x, 10).sample,
    ),
    "dynunet": Real(
        _made("monai.networks.nets", "DynUNet", 3, 1, 3, [3] * 5, [1, 2, 2, 2, 2], [2] * 4),
        _FP16,
        ((1, 1, 128, 128, 128), (1, 1, 48, 48, 48), (1, 1, 32, 32, 32)),
    ),
    "gan": Real(
        _made("monai.networks.nets", "Generator", (128,), (512, 8, 8), (256, 128, 64, 32, 3), (2, 2, 2, 2, 2)),
        _FP16,
        ((64, 128), (4, 128), (1, 128)),
    ),
    "super_resolution": Real(
        _made("monai.networks.blocks", "SubpixelUpsample", 2, 64, 64, 4),
        _FP16,
        ((4, 64, 256, 256), (1, 64, 96, 96), (1, 64, 32, 32)),
    ),
}

MODELS = DECODERS | OTHERS

# What a decoder is given after its usual input, to time a new size.
NEW_SHAPES = {
    "flux_vae": (1, 16, 104, 152),
    "wan_vae": (1, 16, 4, 68, 90),
    "hunyuan_vae": (1, 16, 4, 30, 38),
    "ltx_vae": (1, 128, 7, 15, 22),
    "taesd": (4, 4, 104, 152),
    "dac": (4, 1024, 777),
    "mimi": (16, 512, 213),
    "hifigan": (8, 731, 80),
    "segresnet": (1, 4, 144, 176, 120),
}
