"""Seeded layers of the kinds that models have. A layer's name says which classes it belongs to."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

from .suite import LAYOUTS, Layer

# The most FLOPs, and elements of x, w and y together, which keep a layer to a few milliseconds or less.
BUDGETS = {"cpu": (6e8, 3e6), "cuda": (6e10, 6e7)}
BATCHES = {"cpu": (1, 1, 1, 2, 3, 4, 8), "cuda": (1, 1, 2, 3, 4, 8, 16, 32, 64)}
KINDS = ("dense", "pointwise", "strided", "dilated", "long", "grouped", "depthwise", "multiplier", "thin-in",
         "thin-out", "odd")  # fmt: skip
WIDTHS = (16, 24, 32, 32, 48, 64, 64, 80, 96, 128, 128, 160, 192, 256, 256, 320, 384, 512, 768, 1024)
# The range of an image's side, by size and rank.
SIDES = {
    "tiny": ((2, 32), (1, 8), (2, 4)),
    "medium": ((50, 2000), (12, 64), (6, 20)),
    "large": ((4000, 100_000), (80, 640), (24, 128)),
}


class Traits(NamedTuple):
    op: str
    rank: str
    kind: str
    size: str
    layout: str

    @classmethod
    def of(cls, name: str) -> "Traits":
        if name.count(".") != len(cls._fields):
            raise ValueError(f"a layer is named {name!r}, but those of a sweep are op.rank.kind.size.layout.number")
        return cls(*name.split(".")[:-1])


def _channels(rng: random.Random, kind: str) -> tuple[int, int, int]:
    """The groups, and the inputs and outputs of each."""
    width = rng.choice(WIDTHS)
    other = rng.choice((width, width, width // 2, width * 2, rng.choice(WIDTHS)))
    if kind == "grouped":
        each = rng.choice((2, 4, 8, 16, 24, 32, 64))
        return rng.choice((2, 3, 4, 8, 16, 32)), each, rng.choice((each, each, each * 2, each // 2))
    if kind == "depthwise":
        return rng.choice((width, width, width, 3, 21, 58, 116)), 1, 1
    if kind == "multiplier":
        return rng.choice((3, 8, 16, 32, 64, 128)), 1, rng.choice((2, 2, 3, 4, 8))
    if kind == "odd":
        return 1, rng.randrange(5, 300) | 1, rng.randrange(5, 300)
    thin = rng.choice((1, 1, 2, 3, 3, 4))
    return 1, thin if kind == "thin-in" else width, thin if kind == "thin-out" else other


def _window(rng: random.Random, kind: str, rank: int, transposed: bool) -> tuple[int, int, int]:
    """The kernel, the stride and the dilation."""
    if kind == "pointwise":
        return 1, rng.choice((1, 1, 1, 2)), 1
    if kind == "dilated":
        return rng.choice((3, 3, 3, 2, 5)), 1, rng.choice((2, 2, 3, 4, 6, 12) if rank > 1 else (2, 3, 9, 27, 128))
    if kind == "long":
        kernel = rng.choice(((15, 31, 41, 64, 127), (7, 9, 11, 13), (5, 7))[rank - 1])
        return kernel, rng.choice((1, 1, 2, 4)), 1
    if kind == "strided":
        stride = rng.choice(((2, 3, 4, 5, 8, 10), (2, 2, 3, 4, 8), (2, 2, 3))[rank - 1])
        return rng.choice((stride, stride + 1, 2 * stride, 2 * stride - 1)), stride, 1
    if transposed:
        return *rng.choice(((2, 2), (3, 2), (4, 2), (4, 2), (5, 2), (3, 1))), 1
    kernel = rng.choice((3, 3, 3, 5, 7) if rank < 3 else (3, 3, 3, 5))
    return kernel, rng.choice((1, 1, 1, 2)), rng.choice((1, 1, 1, 1, 2)) if kind == "depthwise" else 1


def _draw(rng: random.Random, traits: Traits, device: str) -> Layer:
    rank, transposed = int(traits.rank[0]), traits.op == "conv_transpose"
    groups, inputs, outputs = _channels(rng, traits.kind)
    windows = [_window(rng, traits.kind, rank, transposed)] * rank
    if rank > 1 and rng.random() < 0.15:  # as in 1x7 and 1x3x3
        windows[rng.randrange(rank)] = (1, 1, 1)
    kernel, stride, dilation = zip(*windows, strict=True)
    low, high = SIDES[traits.size][rank - 1]
    sides = [round(low * (high / low) ** rng.random()) for _ in range(rank)]
    sides = sides[:1] * rank if rng.random() < 0.6 else sides
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padded = rng.random() < 0.85
    padding = tuple(max(r - s + 1, 0) // 2 * padded for r, s in zip(reach, stride, strict=True))
    extra = tuple((r + s) % 2 if transposed and padded and s > 1 else 0 for r, s in zip(reach, stride, strict=True))
    w = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x = (rng.choice(BATCHES[device]), groups * inputs, *sides)
    return Layer("", traits.op, x, (*w, *kernel), stride, padding, dilation, extra, groups)


def _is_plausible(layer: Layer, device: str) -> bool:
    flops, elements = BUDGETS[device]
    mostly_padding = math.prod(layer.w[2:]) > 9 * math.prod(layer.x[2:]) and not layer.transposed
    return min(layer.y) > 0 and layer.flops <= flops and layer.elements <= elements and not mostly_padding


def plausible_layers(count: int, seed: int, device: str) -> list[Layer]:
    """Kinds, operators and layouts take turns. The rest is drawn until the layer fits the device's budget."""
    layers = []
    for number in range(count):
        rng = random.Random(f"{seed} {number}")
        turn, kind = divmod(number, len(KINDS))
        op, layout = ("conv", "conv_transpose")[turn % 2], LAYOUTS[turn // 2 % 2]
        tries = 0
        while True:
            if tries % 200 == 0:  # large images fit less often, and must not be the rarer for it
                rank, size = rng.choice(("1d", "2d", "2d", "3d")), rng.choice(("tiny", "medium", "medium", "large"))
            traits, tries = Traits(op, rank, KINDS[kind], size, layout), tries + 1
            if _is_plausible(layer := _draw(rng, traits, device), device):
                break
        layers.append(replace(layer, name=".".join([*traits, f"{number:04}"])))
    return layers
