"""Convolution, transposed convolution and CARAFE on NumPy arrays and DLPack tensors, for CPUs and NVIDIA GPUs."""

from ._carafe import carafe, carafe_backward
from ._conv import Conv, ConvTranspose, conv, conv_transpose, set_num_threads
from ._core import version as __version__

__all__ = [
    "Conv",
    "ConvTranspose",
    "__version__",
    "carafe",
    "carafe_backward",
    "conv",
    "conv_transpose",
    "set_num_threads",
]
