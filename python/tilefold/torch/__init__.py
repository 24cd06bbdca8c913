"""tilefold's kernels behind PyTorch's own interfaces. docs/pytorch.md is the manual."""

from . import functional
from ._carafe import CARAFE, CARAFEPack, carafe
from ._convert import convert, revert
from ._quantize import quantize

__all__ = ["CARAFE", "CARAFEPack", "carafe", "convert", "functional", "quantize", "revert"]
