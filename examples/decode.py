"""Passes a picture through Stable Diffusion's autoencoder, and decodes it by PyTorch and by tilefold.

Gives both times and the difference. Needs tilefold[examples]. The model comes from the Hugging Face Hub.
"""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tilefold.torch
from stopwatch import median_milliseconds

MODEL = "stabilityai/sd-vae-ft-mse"
PIXELS_PER_LATENT = 8
LARGEST_SIZE = 2048
MOST_DIFFERENCE = 1e-2  # relative, which leaves room for the tf32 that PyTorch allows on CUDA


def fitted(width: int, height: int, size: int) -> tuple[int, int]:
    """The longer side becomes `size`, and each a whole number of latents."""
    scale = size / max(width, height) / PIXELS_PER_LATENT
    columns, rows = (max(round(side * scale), 1) * PIXELS_PER_LATENT for side in (width, height))
    return columns, rows


def compare(vae: Any, latents: torch.Tensor, repeats: int = 3) -> tuple[torch.Tensor, float]:
    """Prints both times and the difference, and returns tilefold's picture and that difference."""
    converted = tilefold.torch.convert(copy.deepcopy(vae))
    vae_last = copy.deepcopy(vae).to(memory_format=torch.channels_last)
    latents_last = latents.contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        theirs, ours = vae.decode(latents).sample, converted.decode(latents).sample
        first_ms = median_milliseconds(lambda: vae.decode(latents).sample.cpu(), repeats)
        last_ms = median_milliseconds(lambda: vae_last.decode(latents_last).sample.cpu(), repeats)
        ours_ms = median_milliseconds(lambda: converted.decode(latents).sample.cpu(), repeats)

    difference = float((ours - theirs).norm() / theirs.norm())
    print(f"PyTorch  {min(first_ms, last_ms):9.1f} ms on {latents.device.type}, in its faster layout")
    print(f"tilefold {ours_ms:9.1f} ms")
    print(f"relative difference {difference:.1e}")
    return ours, difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--output", type=Path, help="a new file for the decoded picture")
    parser.add_argument("--size", type=int, default=256, help="of the longer side, in pixels (default: 256)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")
    if not PIXELS_PER_LATENT <= args.size <= LARGEST_SIZE:
        parser.error(f"--size is {args.size}, but must be from {PIXELS_PER_LATENT} to {LARGEST_SIZE}")

    from diffusers import AutoencoderKL
    from PIL import Image, ImageOps

    if output := args.output:
        if output.exists() or not output.parent.is_dir():
            parser.error(f"--output is {output}, but must be a new file in a folder that exists")
        if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
            parser.error(f"--output is {output}, but must end in a picture's extension, such as .png")
    try:
        picture = ImageOps.exif_transpose(Image.open(args.picture)).convert("RGB")
        vae = AutoencoderKL.from_pretrained(MODEL).to(args.device)
    except OSError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    pixels = torch.from_numpy(np.array(picture.resize(fitted(picture.width, picture.height, args.size))))
    with torch.no_grad():
        x = pixels.to(args.device).permute(2, 0, 1).contiguous()[None] / 127.5 - 1
        latents = vae.encode(x).latent_dist.mode()
    decoded, difference = compare(vae, latents)
    if not difference <= MOST_DIFFERENCE:
        sys.exit("the picture differs from PyTorch's")
    if output:
        levels = ((decoded[0].permute(1, 2, 0) + 1) * 127.5).round().clamp(0, 255)
        Image.fromarray(levels.to("cpu", torch.uint8).numpy()).save(output)


if __name__ == "__main__":
    main()
