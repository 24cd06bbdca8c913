"""On CUDA, PyTorch gave a padded average of a channels-last tensor a wrong gradient until July 2026 (its #188344)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

MAY_MISPLACE_GRADIENTS = torch.__version__ < "2.15"


def is_padded(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Of a call of `avg_pool1d` or `avg_pool2d`."""
    return (args[3] if len(args) > 3 else kwargs.get("padding", 0)) not in (0, (0,), [0], (0, 0), [0, 0])
