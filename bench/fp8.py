"""What `convert(model, precision="fp8")` loses on photographs, and what it gains. See docs/performance/fp8.md."""

import argparse
import copy
import functools
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tilefold.torch
from zoo.real import DECODERS

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from stopwatch import median_milliseconds

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")  # scikit-image's samples
_LARGEST_E4M3, _FEWEST_CHANNELS = 448, 32


def _in_e4m3(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    """As src/cuda/device/fp8.cuh rounds, with one scale for all that lies along `axes`."""
    values = values.half().float()
    scale = torch.exp2(torch.ceil(torch.log2(values.abs().amax(axes, keepdim=True).clamp_min(1e-30) / _LARGEST_E4M3)))
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


def _simulated(decoder: nn.Module) -> nn.Module:
    """Rounds every layer that has enough channels and more than one tap, which is no fewer than the planner would."""
    decoder = copy.deepcopy(decoder)
    for layer in decoder.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and min(layer.weight.shape[:2]) >= _FEWEST_CHANNELS
            and layer.kernel_size[0] > 1
        ):
            layer.weight.copy_(_in_e4m3(layer.weight, (1, 2, 3)))
            layer.register_forward_pre_hook(lambda _, args: _in_e4m3(args[0], (1,)))
    return decoder


def _decibels(picture: Tensor, truth: Tensor) -> float:
    """Of pictures from -1 to 1."""
    return 10 * math.log10(4 / float(F.mse_loss(picture.float().clamp(-1, 1), truth.clamp(-1, 1))))


def photographs(args: argparse.Namespace) -> None:
    import skimage.data
    from diffusers import AutoencoderKL

    device = "cpu" if args.simulate else "cuda"
    vae = AutoencoderKL.from_pretrained(args.weights).to(device)
    ours: Any = _simulated(vae) if args.simulate else tilefold.torch.convert(copy.deepcopy(vae).half(), precision="fp8")
    print("| Photograph, dB | fp8 against fp32 | fp32 against the photograph | fp8 against it |\n|---|--:|--:|--:|")
    for name in PHOTOGRAPHS:
        pixels = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None].to(device) / 127.5 - 1
        side = min(pixels.shape[2:])
        x = F.interpolate(pixels[..., :side, :side], args.size, mode="bilinear", antialias=True)
        latents = vae.encode(x).latent_dist.mode()
        exact, rounded = vae.decode(latents).sample, ours.decode(latents.to(ours.dtype)).sample
        figures = _decibels(rounded, exact), _decibels(exact, x), _decibels(rounded, x)
        print(f"| {name} | " + " | ".join(f"{each:.2f}" for each in figures) + " |", flush=True)


def decoders(args: argparse.Namespace) -> None:
    print("| Model | convert, ms | In fp8, ms | Speed-up | Difference |\n|---|--:|--:|--:|--:|")
    for name in args.models:
        real = DECODERS[name]
        with torch.device("cuda"):
            model, x = real.build().eval().to(real.dtype), torch.randn(real.shapes[0], dtype=real.dtype)

        def call(model: nn.Module, x: Tensor = x, run: Any = real.call) -> Tensor:
            y: Tensor = run(model, x)
            torch.cuda.synchronize()
            return y

        both = [tilefold.torch.convert(copy.deepcopy(model), precision=each) for each in (None, "fp8")]
        plain, rounded = (call(each).float() for each in both)
        before, after = (median_milliseconds(functools.partial(call, each)) for each in both)
        difference = float((rounded - plain).norm() / plain.norm())
        print(f"| {name} | {before:.1f} | {after:.1f} | {before / after:.2f}x | {difference:.1e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    quality, speed = parts.add_parser("photographs"), parts.add_parser("decoders")
    quality.add_argument("--simulate", action="store_true", help="round in PyTorch on the CPU, and sum in fp32")
    quality.add_argument("--size", type=int, choices=(256, 512), default=512)
    quality.add_argument("--weights", default="stabilityai/sd-vae-ft-mse", help="on the Hugging Face Hub, or a folder")
    quality.set_defaults(run=photographs)
    speed.add_argument("--models", nargs="+", choices=DECODERS, default=["flux_vae", "hunyuan_vae", "wan_vae"])
    speed.set_defaults(run=decoders, simulate=False)
    args = parser.parse_args()
    if not (args.simulate or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU, and only `photographs --simulate` runs without one")
    with torch.no_grad():
        args.run(args)


if __name__ == "__main__":
    main()
