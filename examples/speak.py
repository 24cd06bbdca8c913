"""Speaks a text into a WAV file, with the HiFi-GAN decoder of a piper voice run by tilefold.

ONNX Runtime turns the text into a latent. Both then decode that latent, and their waveforms and times are compared.
tilefold also decodes it as a stream of chunks, which gives the first audio long before the whole is done.
Needs tilefold[examples] and the program espeak-ng. The voice comes from the Hugging Face Hub.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import unicodedata
import wave
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stopwatch import median_milliseconds
from vocoder import Decoder, Layer

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# The most that a sample may differ from ONNX Runtime's, at a full scale of 1. fp16 rounds after each of 11 layers.
TOLERANCES = {"cpu": 1e-4, "cuda": 1e-2}
MAX_PHONEMES = 2000  # about two minutes: the voice's attention needs memory for the square of this


def clauses(text: str) -> list[tuple[str, str]]:
    """Each clause with the mark that ends it. espeak-ng drops the marks, and the voice needs them for its pauses."""
    parts = [*re.split(r"""([,.;:?!])["')]*(?:\s+|$)""", " ".join(text.split())), ""]
    return [(words, mark) for words, mark in zip(parts[::2], parts[1::2], strict=True) if words]


def phonemes_of(text: str, language: str) -> str:
    if shutil.which("espeak-ng") is None:
        raise OSError("espeak-ng is not installed: on Debian or Ubuntu, run apt install espeak-ng")
    spoken = []
    for words, mark in clauses(text):
        command = ["espeak-ng", "-q", "--ipa", "-b", "1", "-v", language, "--stdin"]
        ipa = subprocess.run(command, input=words + "\n", capture_output=True, encoding="utf-8", check=True).stdout
        if sounds := re.sub(r"\([a-z-]+\)", "", ipa).split():  # "(fr)" marks a change of language
            spoken.append(" ".join(sounds) + mark)
    return " ".join(spoken)


def phoneme_ids(phonemes: str, table: Mapping[str, Sequence[int]]) -> list[int]:
    """As piper's voices were trained: a start mark, each phoneme, a pad after each of those, and an end mark."""
    known = [symbol for symbol in unicodedata.normalize("NFD", phonemes) if symbol in table]
    if not 0 < len(known) <= MAX_PHONEMES:
        raise ValueError(f"the text has {len(known)} phonemes, but must have from 1 to {MAX_PHONEMES}")
    return [number for symbol in ["^", *known] for number in (*table[symbol], *table["_"])] + list(table["$"])


def split_voice(path: str) -> tuple[Any, Any, dict[str, Layer]]:
    """ONNX Runtime's sessions from phonemes to the latent and from there to the waveform, and the decoder's layers."""
    import onnx
    import onnxruntime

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
    extractor = onnx.utils.Extractor(model)
    encoder, decoder = (
        onnxruntime.InferenceSession(extractor.extract_model(*ends).SerializeToString(), None, ["CPUExecutionProvider"])
        for ends in [([each.name for each in graph.input], [latent]), ([latent], [graph.output[0].name])]
    )
    return encoder, decoder, layers


def encode(encoder: Any, text: str, config: Mapping[str, Any]) -> np.ndarray:
    ids = phoneme_ids(phonemes_of(text, config["espeak"]["voice"]), config["phoneme_id_map"])
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array(scales, np.float32)}
    return encoder.run(None, inputs)[0]


class Speaker:
    """tilefold's decoding of one latent: on NumPy arrays in fp32, or on PyTorch's CUDA tensors in fp16."""

    def __init__(self, layers: Mapping[str, Layer], latent: np.ndarray, device: str) -> None:
        if device == "cpu":
            self._decoder = Decoder(layers)
        else:
            import torch

            self._decoder = Decoder(layers, lambda array: torch.tensor(array, dtype=torch.float16, device="cuda"))
        self._latent = self._decoder.arrange(latent)

    @staticmethod
    def _samples(y: Any) -> np.ndarray:
        return (y if isinstance(y, np.ndarray) else y.float().cpu().numpy()).ravel()

    def whole(self) -> np.ndarray:
        return self._samples(self._decoder(self._latent))

    def pieces(self, frames: int) -> Iterator[np.ndarray]:
        return (self._samples(y) for y in self._decoder.stream(self._latent, frames) if y.shape[2])


def write_wav(path: Path, waveform: np.ndarray, rate: int) -> None:
    with path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(rate)
        wav.writeframes(np.rint(waveform.clip(-1, 1) * 32767).astype(np.int16).tobytes())


def speak(text: str, output: Path, device: str, frames: int) -> None:
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(REPOSITORY, VOICE + ".json")).read_bytes())
    encoder, peer, layers = split_voice(hf_hub_download(REPOSITORY, VOICE))
    latent = encode(encoder, text, config)
    inputs = {peer.get_inputs()[0].name: latent}
    expected, peer_ms = peer.run(None, inputs)[0].ravel(), median_milliseconds(lambda: peer.run(None, inputs))
    speaker, rate = Speaker(layers, latent, device), config["audio"]["sample_rate"]
    waveform, pieces = speaker.whole(), list(speaker.pieces(frames))
    ours_ms, streamed_ms = median_milliseconds(speaker.whole), median_milliseconds(lambda: list(speaker.pieces(frames)))
    first_ms = median_milliseconds(lambda: next(speaker.pieces(frames)))
    difference = float(np.abs(np.stack([waveform, np.concatenate(pieces)]) - expected).max())
    print(f"ONNX Runtime {peer_ms:8.2f} ms, fp32 on the CPU")
    print(f"tilefold     {ours_ms:8.2f} ms, {'fp32 on the CPU' if device == 'cpu' else 'fp16 on CUDA'}")
    print(f"streamed     {streamed_ms:8.2f} ms, in chunks of {frames} frames")
    print(f"first audio  {first_ms:8.2f} ms, for {1e3 * len(pieces[0]) / rate:.0f} ms of speech")
    print(f"The waveforms differ by at most {difference:.1e}.")
    if not difference <= TOLERANCES[device]:
        sys.exit(f"That is more than {TOLERANCES[device]}, so nothing was written.")
    write_wav(output, waveform, rate)
    print(f"Wrote {len(waveform) / rate:.1f} s of speech to {output}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"), help="default: %(default)s")
    parser.add_argument("--device", choices=TOLERANCES, default="cpu", help="cuda runs the decoder in fp16")
    parser.add_argument(
        "--frames", type=int, default=32, help="of the latent in a streamed chunk; default: %(default)s"
    )
    args = parser.parse_args()
    if args.frames < 1:
        parser.error(f"--frames is {args.frames}, but must be at least 1")
    if args.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error("--device is cuda, but PyTorch finds no GPU")
    try:
        speak(args.text, args.output, args.device, args.frames)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
