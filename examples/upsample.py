"""Upsamples a photograph four times with CARAFE, using weights that follow the edges of a full-size grey guide.

A trained encoder would predict the logits. Here they are those of joint bilateral upsampling, which needs no training.

    python examples/upsample.py picture.png
"""

import argparse

import numpy as np
from matplotlib import cbook, image
from matplotlib.figure import Figure

import tilefold

K, S = 5, 4
SPREAD, CONTRAST = 0.7, 0.06  # deviations of the weights: in source pixels, and in brightness


def enlarged(planes: np.ndarray) -> np.ndarray:
    return planes.repeat(S, -2).repeat(S, -1)


def shrunk(planes: np.ndarray) -> np.ndarray:
    return planes.reshape(*planes.shape[:-2], -1, S, planes.shape[-1] // S, S).mean((-3, -1))


def guided_mask(guide: np.ndarray) -> np.ndarray:
    """(K*K, H*S, W*S) weights that favour source pixels that are near and of like brightness."""
    padded = np.pad(shrunk(guide), K // 2, constant_values=np.inf)  # no weight outside the image
    neighbours = enlarged(np.lib.stride_tricks.sliding_window_view(padded, (K, K)).transpose(2, 3, 0, 1))
    rows, columns = (np.arange(K)[:, None] - K // 2 - (np.arange(size) % S + 0.5) / S + 0.5 for size in guide.shape)
    distance = rows[:, None, :, None] ** 2 + columns[None, :, None, :] ** 2
    weights = np.exp(-distance / (2 * SPREAD**2) - (neighbours - guide) ** 2 / (2 * CONTRAST**2))
    return (weights / weights.sum((0, 1))).reshape(K * K, *guide.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the picture to write")
    output = parser.parse_args().output
    photo = image.imread(cbook.get_sample_data("grace_hopper.jpg"))[60:340, 120:400].transpose(2, 0, 1) / 255
    small = shrunk(photo)
    x, mask = small[None].astype(np.float32), guided_mask(photo.mean(0))[None].astype(np.float32)
    panels = {"Nearest": enlarged(small), "CARAFE": tilefold.carafe(x, mask, K, 1, S)[0], "Original": photo}
    figure = Figure((8.6, 3.3), layout="constrained")
    for axes, (title, planes) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(planes.transpose(1, 2, 0).clip(0, 1))
        axes.set_title(title)
        axes.axis("off")
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main()
