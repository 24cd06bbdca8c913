"""What the Piper examples share: finding a voice, turning text into its inputs, and writing a WAV file."""

import argparse
import json
import re
import shutil
import subprocess
import unicodedata
import wave
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

REPOSITORY, USUAL_VOICE = "rhasspy/piper-voices", "en_US-ljspeech-medium"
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


class Voice:
    """From a path, with its .json file beside it, or by a name on the Hugging Face Hub."""

    def __init__(self, name: str) -> None:
        files = [name, f"{name}.json"]
        if not Path(name).is_file():
            if not (parts := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", name)):
                raise ValueError(f"--voice is {name!r}, but must be a file, or a name such as en_US-john-medium")
            from huggingface_hub import hf_hub_download

            folder = "/".join(parts.group(2, 1, 3, 4))
            files = [hf_hub_download(REPOSITORY, f"{folder}/{name}.onnx{suffix}") for suffix in ("", ".json")]
        self.path = files[0]
        self._config: dict[str, Any] = json.loads(Path(files[1]).read_bytes())
        self.rate: int = self._config["audio"]["sample_rate"]

    def inputs(self, text: str) -> dict[str, np.ndarray]:
        """A voice of several speakers uses its first."""
        config = self._config
        phonemes = text if config.get("phoneme_type") == "text" else phonemes_of(text, config["espeak"]["voice"])
        ids = phoneme_ids(phonemes, config["phoneme_id_map"])
        scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
        speaker = {"sid": np.array([0])} if config["num_speakers"] > 1 else {}
        return {
            "input": np.array([ids]),
            "input_lengths": np.array([len(ids)]),
            "scales": np.array(scales, np.float32),
            **speaker,
        }


def write_wav(path: Path, waveform: np.ndarray, rate: int) -> None:
    with path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(rate)
        wav.writeframes(np.rint(waveform.clip(-1, 1) * 32767).astype(np.int16).tobytes())


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"), help="default: %(default)s")
    parser.add_argument("--voice", default=USUAL_VOICE, help="a name or an .onnx file; default: %(default)s")
    return parser
