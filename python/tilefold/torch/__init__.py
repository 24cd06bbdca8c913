"""tilefold's kernels behind PyTorch's own interfaces. docs/pytorch.md is the manual."""

from .._public import publish as _publish
from . import _compiler, _stored, functional  # noqa: F401 (_stored registers its forms with pickle)
from ._carafe import CARAFE, CARAFEPack, carafe
from ._model.convert import convert, revert
from ._model.quantize import quantize
from ._model.report import report
from ._ops import averages as _averages  # noqa: F401 (it mends an operator of older releases)

__all__ = ["CARAFE", "CARAFEPack", "carafe", "convert", "functional", "quantize", "report", "revert"]

_publish(globals())
_compiler.register()
