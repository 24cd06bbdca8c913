"""Quantises a pretrained model with `tilefold.torch.quantize`, and gives its time and how close it stays to float.

    quantize.py resnet PHOTO...    every other photo calibrates, and crops of the rest are classified
    quantize.py piper              the decoder of a piper voice, calibrated on other sentences than it speaks

Needs tilefold[examples], and espeak-ng for piper. The models come from the Hugging Face Hub.
"""

import argparse
import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import classify
import stream
import tilefold.torch
from stopwatch import median_milliseconds
from voices import USUAL_VOICE, Voice

CROPS = 8  # of each photo
CALIBRATION = ("The quick brown fox jumps over the lazy dog.", "Should we measure first, or is a guess enough?")
SPOKEN = "Eight bits are plenty for some layers, and too few for others."


class Decoder(nn.Module):
    """`stream.Decoder` as a PyTorch user would write it."""

    def __init__(self, layers: Mapping[str, stream.Layer]) -> None:
        super().__init__()
        for name, (w, bias, stride, padding, dilation) in layers.items():
            up = name.startswith("ups.")
            kind: Any = nn.ConvTranspose1d if up else nn.Conv1d
            channels = w.shape[:2] if up else w.shape[1::-1]
            layer = kind(*channels, w.shape[2], stride, padding, dilation=dilation, bias=bias is not None)
            layer.load_state_dict({key: torch.tensor(v) for key, v in (("weight", w), ("bias", bias)) if v is not None})
            self.add_module(name.replace(".", "_"), layer)

    def _after_leaky(self, name: str, x: Tensor, slope: float = stream.LEAKY[1]) -> Tensor:
        return self.get_submodule(name)(nn.functional.leaky_relu(x, slope))

    def _block(self, index: int, x: Tensor) -> Tensor:
        for half in range(2):
            x = self._after_leaky(f"resblocks_{index}_convs_{half}", x).add_(x)
        return x

    def forward(self, latent: Tensor) -> Tensor:
        x, count = self.get_submodule("conv_pre")(latent), stream.BLOCKS_PER_STAGE
        for stage in range(stream.STAGES):
            upsampled = self._after_leaky(f"ups_{stage}", x)
            x = self._block(stage * count, upsampled)
            for block in range(1, count):
                x += self._block(stage * count + block, upsampled)
            x /= count
        return self._after_leaky("conv_post", x, stream.LAST_LEAKY[1]).tanh()


def compare(model: nn.Module, batches: Sequence[Tensor], x: Tensor, skip: Sequence[str]) -> nn.Module:
    """Prints the times on x, and returns the quantised model."""
    converted = tilefold.torch.convert(copy.deepcopy(model), frozen=True, memory_format=torch.channels_last)
    quantized = tilefold.torch.quantize(copy.deepcopy(model), batches, skip=skip, memory_format=torch.channels_last)
    for name, each in (("PyTorch fp32", model), ("tilefold fp32", converted), ("tilefold int8", quantized)):
        print(f"{name:14} {median_milliseconds(partial(each, x)):7.2f} ms")
    return quantized


def resnet(photos: Sequence[Path], skip: Sequence[str]) -> None:
    import timm
    from PIL import Image, ImageOps
    from torchvision.transforms import RandomResizedCrop

    model = timm.create_model(classify.MODEL, pretrained=True).eval().to(memory_format=torch.channels_last)
    transform, crop = (
        timm.data.create_transform(**timm.data.resolve_model_data_config(model)),
        RandomResizedCrop(256, (0.4, 1)),
    )
    torch.manual_seed(0)
    images = [ImageOps.exif_transpose(Image.open(photo)).convert("RGB") for photo in photos]
    batches = [torch.stack([transform(crop(image)) for _ in range(CROPS)]) for image in images]
    batches = [batch.contiguous(memory_format=torch.channels_last) for batch in batches]
    quantized = compare(model, batches[::2], batches[1][:1], skip)
    theirs, ours = (torch.cat([each(batch) for batch in batches[1::2]]).topk(5).indices for each in (model, quantized))
    same = theirs[:, :, None] == ours[:, None, :]
    print(f"On {len(same)} crops, {same.sum() / (5 * len(same)):.1%} of float's top five are among int8's top five.")
    first, among = int(same[:, 0, 0].sum()), int(same[:, 0].sum())
    print(f"Float's first class is int8's first for {first}, and among its five for {among}.")


def piper(skip: Sequence[str]) -> None:
    import onnxruntime

    onnxruntime.set_seed(0)
    voice = Voice(USUAL_VOICE)
    encoder, _, layers = stream.split_voice(voice.path)
    latent, *batches = (torch.tensor(encoder.run(None, voice.inputs(text))[0]) for text in (SPOKEN, *CALIBRATION))
    model = Decoder(layers)
    expected, waveform = model(latent), compare(model, batches, latent, skip)(latent)
    ratio = 20 * (expected.norm() / (waveform - expected).norm()).log10()
    seconds = expected.numel() / voice.rate
    print(f"{seconds:.1f} s of speech; the signal-to-noise ratio is {ratio:.1f} dB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=["resnet", "piper"])
    parser.add_argument("photos", nargs="*", type=Path)
    parser.add_argument("--skip", nargs="+", default=[], metavar="PATTERN", help="modules to leave in float")
    args = parser.parse_args()
    if args.model == "resnet" and len(args.photos) < 2:
        parser.error("resnet needs at least two photos")
    try:
        with torch.no_grad():
            resnet(args.photos, args.skip) if args.model == "resnet" else piper(args.skip)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
