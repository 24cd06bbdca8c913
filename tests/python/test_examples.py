"""The examples' logic, on small models with random weights."""

import json
import shutil
import types
import wave

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import classify
import decode
import tilefold
import upsample
import voices
from helpers import assert_close
from stream import Decoder, Layer


def random_voice():
    def layer(*shape, stride=1, padding=0, dilation=1):
        w = torch.randn(shape) / (shape[1] * shape[2]) ** 0.5
        return Layer(w.numpy(), torch.randn(shape[1 if stride > 1 else 0]).numpy() / 4, stride, padding, dilation)

    layers = {"conv_pre": layer(16, 6, 7, padding=3), "conv_post": layer(1, 2, 7, padding=3)._replace(bias=None)}
    for stage, width in enumerate([8, 4, 2]):
        layers[f"ups.{stage}"] = layer(2 * width, width, 8, stride=4, padding=2)
        for block, reach in enumerate([1, 2, 3]):
            for step, dilation in enumerate([1, 3]):
                options = {"padding": reach * dilation, "dilation": dilation}
                layers[f"resblocks.{3 * stage + block}.convs.{step}"] = layer(width, width, 2 * reach + 1, **options)
    return layers


def unfused_hifigan(layers, x):
    def apply(name, x):
        w, bias, stride, padding, dilation = layers[name]
        function = F.conv_transpose1d if name.startswith("ups") else F.conv1d
        tensors = (None if each is None else torch.from_numpy(each).double() for each in (w, bias))
        return function(x, *tensors, stride, padding, dilation=dilation)

    def block(index, x):
        for step in range(2):
            x = x + apply(f"resblocks.{index}.convs.{step}", F.leaky_relu(x, 0.1))
        return x

    x = apply("conv_pre", x)
    for stage in range(3):
        x = apply(f"ups.{stage}", F.leaky_relu(x, 0.1))
        x = sum(block(3 * stage + i, x) for i in range(3)) / 3
    return apply("conv_post", F.leaky_relu(x)).tanh()


@pytest.mark.parametrize("place", [np.asarray, torch.tensor])
def test_the_streamed_decoder_is_hifigan(place):
    layers, latent = random_voice(), torch.randn(1, 6, 15)
    decoder = Decoder(layers, place)
    x, expected = decoder.arrange(latent.numpy()), unfused_hifigan(layers, latent.double())
    for frames in (1, 4, 15):
        assert_close(np.concatenate([np.asarray(piece) for piece in decoder.stream(x, frames)], 2), expected)


def test_clauses_keep_their_marks_and_numbers_stay_whole():
    assert voices.clauses(' Well,\r\n"it is 3.5!" Yes') == [("Well", ","), ('"it is 3.5', "!"), ("Yes", "")]
    assert voices.clauses(" ") == []


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_text_is_never_an_option_of_espeak():
    assert voices.phonemes_of("--version", "en") == voices.phonemes_of("version", "en") != ""


def test_phoneme_ids():
    table = {"_": [0], "^": [1], "$": [2], "a": [14], ".": [10]}
    assert voices.phoneme_ids("a€.", table) == [1, 0, 14, 0, 10, 0, 2]
    for phonemes in ("", "a" * (voices.MAX_PHONEMES + 1)):
        with pytest.raises(ValueError, match=f"has {len(phonemes)} phonemes"):
            voices.phoneme_ids(phonemes, table)


def test_a_voice_comes_from_a_file_or_by_a_well_formed_name(tmp_path):
    config = {"audio": {"sample_rate": 8000}, "num_speakers": 2, "phoneme_type": "text"}
    config["inference"] = {"noise_scale": 0.5, "length_scale": 1, "noise_w": 0.25}
    config["phoneme_id_map"] = {"_": [0], "^": [1], "$": [2], "a": [4]}
    (tmp_path / "a.onnx").touch()
    (tmp_path / "a.onnx.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    inputs = {name: value.tolist() for name, value in voices.Voice(str(tmp_path / "a.onnx")).inputs("a").items()}
    assert inputs == {"input": [[1, 0, 4, 0, 2]], "input_lengths": [5], "scales": [0.5, 1, 0.25], "sid": [0]}
    with pytest.raises(ValueError, match="--voice is 'john'"):
        voices.Voice("john")


def test_wav_file(tmp_path):
    voices.write_wav(tmp_path / "a.wav", np.array([0, 0.25, -2], np.float32), 22050)
    with wave.open(str(tmp_path / "a.wav")) as wav:
        assert (wav.getnchannels(), wav.getframerate()) == (1, 22050)
        assert np.frombuffer(wav.readframes(9), np.int16).tolist() == [0, 8192, -32767]


def test_classify_lists_pytorchs_top_five(capsys):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 20)).eval()
    x = torch.randn(1, 3, 4, 4)
    assert classify.compare(model, x, "class {}".format)
    listed = [int(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "class" in line]
    assert listed == model(x)[0].topk(5).indices.tolist()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(
            nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2), nn.Conv2d(8, 3, 3)
        )

    def decode(self, latents):
        return types.SimpleNamespace(sample=self.decoder(latents))


def test_decode_gives_pytorchs_picture_and_both_times(capsys, no_grad):
    vae, latents = Autoencoder(), torch.randn(1, 4, 6, 5)
    picture, difference = decode.compare(vae, latents, 1)
    assert_close(picture, vae.decode(latents).sample)
    assert 0 < difference < 1e-5
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["PyTorch", "tilefold", "relative"]
    assert [decode.fitted(*sides, 256) for sides in ((640, 427), (3, 900))] == [(256, 168), (8, 256)]


def test_the_guided_mask_keeps_an_edge_that_crosses_source_pixels():
    guide = np.zeros((24, 32))
    guide[:, 14:] = 1
    y = tilefold.carafe(upsample.shrunk(guide)[None, None], upsample.guided_mask(guide)[None], 5, 1, 4)
    np.testing.assert_allclose(y[0, 0], guide, atol=1e-6)
