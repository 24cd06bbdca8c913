"""PyTorch's convolutions, with its signatures and a fused `activation=`, on tilefold's kernels."""

from .._public import publish as _publish
from ._ops.functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]

_publish(globals())
