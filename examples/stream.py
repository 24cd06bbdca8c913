"""Streams the HiFi-GAN decoder of a Piper voice of medium quality, which gives its first audio long before the last.

ONNX Runtime turns the text into a latent, and decodes that whole for comparison. In the decoder, three times, a
transposed convolution upsamples, and three residual blocks are averaged. Needs tilefold[examples] and espeak-ng.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilefold
from stopwatch import median_milliseconds
from voices import Voice, make_parser, write_wav

Tensor = Any

STAGES, BLOCKS_PER_STAGE = 3, 3
LEAKY, LAST_LEAKY = ("leaky_relu", 0.1), ("leaky_relu", 0.01)
# The most that a sample may differ from ONNX Runtime's, at a full scale of 1. fp16 rounds after each of 11 layers.
TOLERANCES = {"cpu": 1e-4, "cuda": 1e-2}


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

    def stream(self, latent: Tensor, frames: int) -> Iterator[Tensor]:
        """The waveform in pieces, one for each chunk of that many frames. The first few may be empty."""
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


def split_voice(path: str) -> tuple[Any, Any, dict[str, Layer]]:
    """ONNX Runtime's sessions from phonemes to the latent and from there to the waveform, and the decoder's layers."""
    import onnxruntime

    import onnx

    model = onnx.load(path)
    graph = model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    layers = {}
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and node.input[1].startswith("dec."):
            name = node.input[1].removeprefix("dec.").removesuffix(".weight")
            w, *bias = (onnx.numpy_helper.to_array(tensors[each]) for each in node.input[1:])
            given = {attribute.name: attribute.ints for attribute in node.attribute}
            layers[name] = Layer(
                w, next(iter(bias), None), *(given[key][0] for key in ("strides", "pads", "dilations"))
            )
            if name == "conv_pre":
                latent = node.input[0]
                shape = ["batch", w.shape[1], "frames"]
                graph.value_info.append(onnx.helper.make_tensor_value_info(latent, onnx.TensorProto.FLOAT, shape))
    if f"ups.{STAGES - 1}" not in layers or "resblocks.0.convs.0" not in layers:
        raise ValueError("--voice has another decoder, but must have that of the medium voices")
    extractor = onnx.utils.Extractor(model)
    encoder, decoder = (
        onnxruntime.InferenceSession(extractor.extract_model(*ends).SerializeToString(), None, ["CPUExecutionProvider"])
        for ends in [([each.name for each in graph.input], [latent]), ([latent], [graph.output[0].name])]
    )
    return encoder, decoder, layers


def make_decoder(layers: Mapping[str, Layer], device: str) -> Decoder:
    if device == "cpu":
        return Decoder(layers)
    import torch

    if not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch finds no GPU")
    return Decoder(layers, lambda array: torch.tensor(array, dtype=torch.float16, device="cuda"))


def speak(voice: Voice, text: str, output: Path, device: str, frames: int) -> None:
    encoder, peer, layers = split_voice(voice.path)
    decoder, latent = make_decoder(layers, device), encoder.run(None, voice.inputs(text))[0]
    inputs, arranged = {peer.get_inputs()[0].name: latent}, decoder.arrange(latent)

    def pieces() -> Iterator[np.ndarray]:
        for y in decoder.stream(arranged, frames):
            if y.shape[2]:
                yield (y if isinstance(y, np.ndarray) else y.float().cpu().numpy()).ravel()

    waveform, first = np.concatenate(list(pieces())), 1e3 * len(next(pieces())) / voice.rate
    difference = float(np.abs(waveform - peer.run(None, inputs)[0].ravel()).max())
    print(f"ONNX Runtime {median_milliseconds(lambda: peer.run(None, inputs)):8.2f} ms, whole")
    print(f"streamed     {median_milliseconds(lambda: list(pieces())):8.2f} ms, in chunks of {frames} frames")
    print(f"first audio  {median_milliseconds(lambda: next(pieces())):8.2f} ms, for {first:.0f} ms of speech")
    print(f"The waveforms differ by at most {difference:.1e}.")
    if not difference <= TOLERANCES[device]:
        sys.exit(f"That is more than {TOLERANCES[device]}, so nothing was written.")
    write_wav(output, waveform, voice.rate)
    print(f"Wrote {len(waveform) / voice.rate:.1f} s of speech to {output}.")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--device", choices=TOLERANCES, default="cpu", help="cuda runs the decoder in fp16")
    parser.add_argument("--frames", type=int, default=32, help="of the latent in a chunk; default: %(default)s")
    args = parser.parse_args()
    if args.frames < 1:
        parser.error(f"--frames is {args.frames}, but must be at least 1")
    try:
        speak(Voice(args.voice), args.text, args.output, args.device, args.frames)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
