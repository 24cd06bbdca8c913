"""tilefold's kernels behind PyTorch's own interfaces. docs/pytorch.md is the manual."""

from . import functional
from ._convert import convert, revert

__all__ = ["convert", "functional", "revert"]
