"""A 1D layer on a signal that arrives in chunks. docs/streaming.md has the rules."""

import threading
from typing import NoReturn

from . import _core
from ._conv import Conv, ConvTranspose
from ._frameworks import Tensor, framework_of


class Streamer:
    """The outputs of `push` for chunks of any length, and then of `flush`, are together the layer's whole output.

    Each output is given as soon as all that it depends on has arrived, so a result may have a length of 0. A streamer
    serves one signal, or one batch of them, at a time. Streamers of one layer share its packed weights.
    """

    def __init__(self, layer: Conv | ConvTranspose) -> None:
        if not isinstance(layer, (Conv, ConvTranspose)):
            raise TypeError(f"layer is of type {type(layer).__name__}, but must be a Conv or a ConvTranspose")
        self._native = _core.Streamer(layer._native)
        self._lock = threading.Lock()  # the native calls release the GIL
        self._latest: Tensor = None

    def push(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """The outputs that the chunk x, of shape (N, C, length), completes. They are channels-last.

        Args:
            residual: the next chunk, of any length, of a signal that is in step with the whole output. Outputs wait
                for it. Only a signal whose first call gave a residual can have one.
        """
        return self._advance(x, residual, False)

    def flush(self, x: Tensor | None = None, *, residual: Tensor | None = None) -> Tensor:
        """Ends the signal, after a last chunk if one is given. Returns all that is left, and resets."""
        return self._advance(x, residual, True)

    def reset(self) -> None:
        """Drops the signal, to begin another."""
        with self._lock:
            self._native.reset()
            self._latest = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Streamer cannot be pickled or copied: make another from the layer")

    def _advance(self, x: Tensor, residual: Tensor, last: bool) -> Tensor:
        with self._lock:
            empty = last and x is None
            if empty and self._latest is None:
                raise ValueError("x is None, but a signal needs one chunk at least, to give its batch size")
            x = self._latest if empty else x
            framework = framework_of(x, "x")
            y = self._native.advance(framework, x, empty, residual, last)
            self._latest = None if last else x
            return framework.finish(y, (x, residual))
