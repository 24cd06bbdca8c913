"""ONNX files: two published voices, and libraries' own classes with random weights, exported by PyTorch."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Inputs = dict[str, np.ndarray]


class File(NamedTuple):
    make: Callable[[Path], str]  # writes it there if need be, and returns where it is
    inputs: Callable[[int], Inputs]  # of each turn
    varies: bool = False  # whether their shapes do


def _published(repository: str, name: str) -> Callable[[Path], str]:
    return lambda _: importlib.import_module("huggingface_hub").hf_hub_download(repository, name)


def _tokens(run: int, usual: int) -> np.ndarray:
    return np.random.default_rng(run).integers(1, 100, (1, usual + (run + 1) // 2 * (-1) ** run))


def _piper(run: int) -> Inputs:
    ids = _tokens(run, 120)
    return {"input": ids, "input_lengths": np.array(ids.shape[1:]), "scales": np.array([0, 1, 0], np.float32)}


def _kokoro(run: int) -> Inputs:
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": _tokens(run, 30), "style": style, "speed": np.ones(1, np.float32)}


def _exported(module: str, build: Callable[[Any], Any], shape: tuple[int, ...]) -> File:
    x = np.random.default_rng(0).standard_normal(shape, np.float32)

    def make(path: Path) -> str:
        if not path.exists():
            import torch

            torch.manual_seed(0)
            path.parent.mkdir(parents=True, exist_ok=True)
            model = build(importlib.import_module(module)).eval()
            with torch.no_grad():
                torch.onnx.export(model, (torch.from_numpy(x),), path, input_names=["x"], dynamo=False)
        return str(path)

    return File(make, lambda run: {"x": x})


def _quantized(name: str, form: str) -> File:
    def make(path: Path) -> str:
        if not path.exists():
            from onnxruntime import quantization as q

            source = path.with_stem(f"{name}_prepared")
            q.quant_pre_process(FILES[name].make(path.with_stem(name)), source, skip_symbolic_shape=True)
            if form == "dynamic":
                q.quantize_dynamic(source, path, weight_type=q.QuantType.QUInt8)
            else:
                batches = iter([FILES[name].inputs(0), None])
                reader = type("Reader", (q.CalibrationDataReader,), {"get_next": lambda _: next(batches)})()
                options = {"per_channel": True, "activation_type": q.QuantType.QUInt8}
                q.quantize_static(source, path, reader, q.QuantFormat[form], **options)
        return str(path)

    return File(make, lambda run: FILES[name].inputs(run))


def _classifier(name: str) -> File:
    return _exported("timm", lambda timm: timm.create_model(name), (1, 3, 224, 224))


def _vae(diffusers: Any) -> Any:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).decoder


def _unet(nets: Any) -> Any:
    return nets.DynUNet(3, 1, 3, [3] * 5, [1, 2, 2, 2, 2], [2] * 4)


FILES = {
    "piper": File(
        _published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), _piper, True
    ),
    "kokoro": File(_published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), _kokoro, True),
    "sd_vae": _exported("diffusers", _vae, (1, 4, 24, 24)),
    "unet3d": _exported("monai.networks.nets", _unet, (1, 1, 64, 64, 64)),
    "resnet50": _classifier("resnet50"),
    "taesd": _exported("diffusers", lambda diffusers: diffusers.AutoencoderTiny().decoder, (1, 4, 32, 32)),
    "efficientnetv2": _classifier("tf_efficientnetv2_s"),
    "efficientnet": _classifier("efficientnet_b0"),
    "regnet": _classifier("regnetx_016"),
    "densenet": _classifier("densenet121"),
    "resnet50_qdq": _quantized("resnet50", "QDQ"),
    "unet3d_qdq": _quantized("unet3d", "QDQ"),
    "unet3d_qlinear": _quantized("unet3d", "QOperator"),
    "piper_dynamic": _quantized("piper", "dynamic")._replace(varies=True),
}
