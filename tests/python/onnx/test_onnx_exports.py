"""Real classes of models, through both of PyTorch's exporters."""

import numpy as np
import pytest

from graphs import assert_close, options
from tilefold.onnx._report import recorded_session

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore")


def vae_decoder():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(16, 32), norm_num_groups=8, **blocks)
    return vae.decoder, (1, 4, 8, 6)


def dac_decoder():
    transformers = pytest.importorskip("transformers")
    config = transformers.DacConfig(encoder_hidden_size=4, downsampling_ratios=[2, 3], decoder_hidden_size=32)
    return transformers.DacModel(config).decoder, (1, 16, 10)


def hifigan():
    transformers = pytest.importorskip("transformers")
    shape = {"upsample_rates": [4], "upsample_kernel_sizes": [8], "resblock_kernel_sizes": [3, 7]}
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=16, initializer_range=0.1, **shape)
    return transformers.SpeechT5HifiGan(config), (2, 9, 80)


def resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[1, 1])
    return transformers.ResNetModel(config), (1, 3, 32, 24)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("build", [vae_decoder, dac_decoder, hifigan, resnet])
def test_an_exported_model_gives_what_pytorch_does_at_any_size(build, dynamo, tmp_path):
    model, shape = build()
    axis, path = 1 if build is hifigan else 2, tmp_path / "model.onnx"
    extents = {"dynamic_shapes": [{axis: torch.export.Dim.AUTO}]} if dynamo else {"dynamic_axes": {"x": {axis: "n"}}}
    with torch.no_grad():
        torch.onnx.export(
            model.eval(), (torch.randn(shape),), path, input_names=["x"], dynamo=dynamo, verbose=False, **extents
        )
        session, nodes = recorded_session(path, options(2))
        assert {node.region is None for node in nodes if "Conv" in node.op} == {False}
        for factor in (1, 3):
            x = torch.randn(*(extent * factor if i == axis else extent for i, extent in enumerate(shape)))
            wanted = model(x)
            wanted = wanted if isinstance(wanted, torch.Tensor) else wanted[0]
            assert_close(session.run(None, {"x": x.numpy()})[0], np.asarray(wanted))
