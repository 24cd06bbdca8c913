"""Classifies a photo with a pretrained ResNet-18, by PyTorch and by tilefold, and gives the top five and both times.

Needs tilefold[examples]. The model comes from the Hugging Face Hub.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import tilefold.torch
from stopwatch import median_milliseconds

MODEL = "hf-hub:timm/resnet18.a1_in1k"


def compare(model: torch.nn.Module, x: torch.Tensor, describe: Callable[[int], str]) -> bool:
    """Prints both top fives and both times, and returns whether the classes agree."""
    converted = tilefold.torch.convert(copy.deepcopy(model), frozen=True, memory_format=torch.channels_last)
    model_last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    x_last = x.contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        theirs, ours = model(x)[0].softmax(0), converted(x_last)[0].softmax(0)
        first_ms = median_milliseconds(lambda: model(x).cpu(), 25)
        last_ms = median_milliseconds(lambda: model_last(x_last).cpu(), 25)
        ours_ms = median_milliseconds(lambda: converted(x_last).cpu(), 25)

    classes = ours.topk(5).indices.tolist()
    print("tilefold  PyTorch")
    for index in classes:
        print(f"{ours[index]:8.2%} {theirs[index]:8.2%}  {describe(index)}")
    print(f"PyTorch  {min(first_ms, last_ms):6.2f} ms on {x.device.type}, in its faster layout")
    print(f"tilefold {ours_ms:6.2f} ms")
    return classes == theirs.topk(5).indices.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")

    import timm
    from PIL import Image, ImageOps

    try:
        photo = ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB")
        model = timm.create_model(MODEL, pretrained=True).eval()
    except OSError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = transform(photo).unsqueeze(0).to(args.device)
    if not compare(model.to(args.device), x, timm.data.ImageNetInfo().index_to_description):
        sys.exit("the top five differ from PyTorch's")


if __name__ == "__main__":
    main()
