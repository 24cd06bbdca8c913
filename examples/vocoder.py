"""The HiFi-GAN decoder of a piper voice of medium quality, on tilefold's prepared layers.

Three times, a transposed convolution upsamples, and three residual blocks with different kernels are averaged. The
activations, the residuals and the division of the average are all fused into the convolutions.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import tilefold

Tensor = Any

STAGES, BLOCKS_PER_STAGE = 3, 3
LEAKY, LAST_LEAKY = ("leaky_relu", 0.1), ("leaky_relu", 0.01)


class Layer(NamedTuple):
    w: np.ndarray
    bias: np.ndarray | None
    stride: int
    padding: int
    dilation: int


class Decoder:
    """From a latent (N, channels, frames) to a waveform (N, 1, samples).

    `layers` are named as in the voice, less "dec.". `place` makes a NumPy array a tensor of the wanted device and type.
    """

    def __init__(self, layers: Mapping[str, Layer], place: Callable[[np.ndarray], Tensor] = np.asarray) -> None:
        def make(name: str, **options: Any) -> Any:
            w, bias, stride, padding, dilation = layers[name]
            kind = tilefold.ConvTranspose if name.startswith("ups.") else tilefold.Conv
            options |= {"stride": stride, "padding": padding, "dilation": dilation}
            return kind(place(w), None if bias is None else place(bias), **options)

        def block(index: int) -> tuple[Any, Any]:
            first = make(f"resblocks.{index}.convs.0", input_activation=LEAKY)
            return first, make(f"resblocks.{index}.convs.1", input_activation=LEAKY, output_scale=1 / BLOCKS_PER_STAGE)

        self._place = place
        self._first = make("conv_pre")
        self._upsamplers = [make(f"ups.{stage}", input_activation=LEAKY) for stage in range(STAGES)]
        self._blocks = [
            [block(stage * BLOCKS_PER_STAGE + i) for i in range(BLOCKS_PER_STAGE)] for stage in range(STAGES)
        ]
        widths = [layers[f"ups.{stage}"].w.shape[1] for stage in range(STAGES)]
        self._adders = [tilefold.Conv(place(np.ones((width, 1, 1), np.float32)), groups=width) for width in widths]
        self._last = make("conv_post", input_activation=LAST_LEAKY, activation="tanh")

    def arrange(self, latent: np.ndarray) -> Tensor:
        """The latent on the device and channels-last, which every layer's output then is too."""
        return self._place(np.ascontiguousarray(latent.swapaxes(1, 2))).swapaxes(1, 2)

    def __call__(self, latent: Tensor) -> Tensor:
        x = self._first(latent)
        for upsample, blocks in zip(self._upsamplers, self._blocks, strict=True):
            upsampled, x = upsample(x), None
            for first, second in blocks:
                hidden = first(upsampled, residual=upsampled)
                share = second(hidden, residual=hidden)
                if x is None:
                    x = share
                else:
                    x += share
        return self._last(x)

    def stream(self, latent: Tensor, frames: int) -> Iterator[Tensor]:
        """The same waveform in pieces, one for each chunk of that many frames. The first few may be empty."""
        streamers: dict[tuple[Any, Any], tilefold.Streamer] = {}

        def run(layer: Any, x: Tensor, residual: Tensor = None, use: Any = None) -> Tensor:
            if (layer, use) not in streamers:
                streamers[layer, use] = tilefold.Streamer(layer)
            streamer = streamers[layer, use]
            return (streamer.flush if last else streamer.push)(x, residual=residual)

        for start in range(0, latent.shape[2], frames):
            last = start + frames >= latent.shape[2]
            x = run(self._first, latent[:, :, start : start + frames])
            for upsample, blocks, add in zip(self._upsamplers, self._blocks, self._adders, strict=True):
                upsampled, x = run(upsample, x), None
                for first, second in blocks:
                    hidden = run(first, upsampled, upsampled)
                    share = run(second, hidden, hidden)
                    # Blocks lag by different amounts. A layer that copies its input waits for its residual, and adds.
                    x = share if x is None else run(add, share, x, use=second)
            yield run(self._last, x)
