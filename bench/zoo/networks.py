"""Seven models, with random weights, and the inputs that they are timed on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _nnunet() -> nn.Module:
    """As nnU-Net plans it for thick slices: the first kernel and the outer strides leave the depth alone."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    return PlainConvUNet(
        input_channels=1,
        n_stages=6,
        features_per_stage=[32, 64, 128, 256, 320, 320],
        conv_op=nn.Conv3d,
        kernel_sizes=[(1, 3, 3), *[(3, 3, 3)] * 5],
        strides=[(1, 1, 1), (1, 2, 2), (2, 2, 2), (2, 2, 2), (1, 2, 2), (1, 2, 2)],
        n_conv_per_stage=2,
        num_classes=4,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def _monai_unet() -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)


def _vae_decoder() -> nn.Module:
    """Stable Diffusion's."""
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, block_out_channels=(128, 256, 512, 512), layers_per_block=2)


def _resnet18() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18()


class UNet(nn.Module):
    """The 2D U-Net of 64 to 1024 channels, with padding and batch norm."""

    def __init__(self) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            layers: list[nn.Module] = []
            for channels in (inputs, outputs):
                layers += [nn.Conv2d(channels, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
            return nn.Sequential(*layers)

        widths = [64, 128, 256, 512]
        self.first = stage(3, widths[0])
        self.down = nn.ModuleList(stage(width, 2 * width) for width in widths)
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in reversed(widths))
        self.up = nn.ModuleList(stage(2 * width, width) for width in reversed(widths))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips, x = [], self.first(x)
        for stage in self.down:
            skips.append(x)
            x = stage(F.max_pool2d(x, 2))
        for upsample, stage in zip(self.upsample, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), upsample(x)], 1))
        return self.head(x)


class _Skip(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.inner = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.inner(x)], 1)


def _pix2pix() -> nn.Module:
    """The generator for 256 x 256 pixels, of eight levels, without its dropout."""

    def down(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.LeakyReLU(0.2, True), nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)]

    def up(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.ReLU(True), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs)]

    level = _Skip(*down(512, 512), *up(512, 512))
    for outer, inner in [(512, 512), (512, 512), (512, 512), (256, 512), (128, 256), (64, 128)]:
        level = _Skip(*down(outer, inner), nn.BatchNorm2d(inner), level, *up(2 * inner, outer))
    first, last = nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.ConvTranspose2d(128, 3, 4, 2, 1)
    return nn.Sequential(first, level, nn.ReLU(True), last, nn.Tanh())


class PiperDecoder(nn.Module):
    """The network of examples/stream.py in PyTorch's modules, with the sizes of a voice of medium quality."""

    def __init__(self) -> None:
        super().__init__()

        def block(width: int, kernel: int, *dilations: int) -> nn.ModuleList:
            return nn.ModuleList(nn.Conv1d(width, width, kernel, 1, each * (kernel // 2), each) for each in dilations)

        stages = [(128, 8), (64, 8), (32, 4)]
        self.first = nn.Conv1d(192, 256, 7, padding=3)
        self.upsample = nn.ModuleList(nn.ConvTranspose1d(2 * width, width, 2 * by, by, by // 2) for width, by in stages)
        self.stages = nn.ModuleList(
            nn.ModuleList([block(width, 3, 1, 2), block(width, 5, 2, 6), block(width, 7, 3, 12)]) for width, _ in stages
        )
        self.last = nn.Conv1d(32, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for upsample, blocks in zip(self.upsample, self.stages, strict=True):
            upsampled, shares = upsample(F.leaky_relu(x, 0.1)), []
            for block in blocks:
                x = upsampled
                for layer in block:
                    x = layer(F.leaky_relu(x, 0.1)) + x
                shares.append(x)
            x = (shares[0] + shares[1] + shares[2]) / 3
        return self.last(F.leaky_relu(x)).tanh()


class Network(NamedTuple):
    make: Callable[[], nn.Module]
    inference: tuple[int, ...]  # the input's shape on a GPU
    training: tuple[int, ...]
    on_cpu: tuple[int, ...]

    def shape(self, device: str, mode: str) -> tuple[int, ...]:
        return self.on_cpu if device == "cpu" else getattr(self, mode)


# Those that take the longest to compile come first.
NETWORKS = {
    "vae_decoder": Network(_vae_decoder, (1, 4, 64, 64), (2, 4, 32, 32), (1, 4, 16, 16)),
    "nnunet": Network(_nnunet, (2, 1, 20, 256, 224), (2, 1, 20, 256, 224), (1, 1, 12, 96, 96)),
    "monai_unet": Network(_monai_unet, (4, 1, 96, 96, 96), (8, 1, 96, 96, 96), (1, 1, 96, 96, 96)),
    "unet_2d": Network(UNet, (8, 3, 512, 512), (4, 3, 512, 512), (1, 3, 192, 192)),
    "resnet18": Network(_resnet18, (256, 3, 224, 224), (128, 3, 224, 224), (8, 3, 224, 224)),
    "pix2pix": Network(_pix2pix, (32, 3, 256, 256), (32, 3, 256, 256), (2, 3, 256, 256)),
    "piper": Network(PiperDecoder, (16, 192, 400), (32, 192, 32), (1, 192, 400)),
}
SLOWEST_TO_COMPILE = next(iter(NETWORKS))


@torch.no_grad()
def build(name: str, device: str) -> nn.Module:
    """The same weights in every process. They keep the signal's size, so that each layer shows in the output."""
    torch.manual_seed(0)
    model = NETWORKS[name].make().to(device)
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            terms = module.weight.numel() / module.out_channels
            terms /= torch.Size(module.stride).numel() if module.transposed else 1
            module.weight.normal_(0, terms**-0.5)
        elif isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.4, 0.8)
    return model
