"""What each PyTorch function means in the graph. Importing these fills `operation.RULES`."""

from . import convolution, index_maps, norms, pointwise, views  # noqa: F401
