"""The extension in python/native."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

# Shape, strides in elements, the name of the element type, the CUDA ordinal or -1, and the address modulo 16.
_Layout = tuple[tuple[int, ...], tuple[int, ...], str, int, int]
_Activation = tuple[str, float, float] | None

version: str

class PaddingMode(enum.Enum):
    fixed = 0
    same_upper = 1
    same_lower = 2

class Options:
    def __init__(
        self,
        blocking: tuple[str | None, tuple[str, Sequence[int]] | None, Sequence[int]],
        transposed: bool,
        stride: Sequence[int],
        padding: Sequence[int],
        padding_end: Sequence[int],
        padding_mode: PaddingMode,
        dilation: Sequence[int],
        groups: int,
        output_padding: Sequence[int],
        output_shape: Sequence[int],
        input_activation: _Activation,
        output_scale: float,
        activation: _Activation,
        precision: str | None,
        algorithm: str | None,
        workspace_limit: int | None,
        upsample: Sequence[int],
        /,
    ) -> None: ...
    def quantized(
        self, x_zero_point: int, x_scale: float | None, y_scale: float | None, y_zero_point: int, half_away: bool, /
    ) -> Options: ...
    def check(
        self, w: _Layout, bias: _Layout | None, w_scale: _Layout | None, w_zero_point: _Layout | None, /
    ) -> None: ...
    def check_scales(self, address: int, count: int, /) -> None: ...
    def with_format(self, channels_last: bool | Callable[..., bool] | None, stands_in: bool, /) -> Options: ...

class Plan:
    algorithm: str
    detail: str
    packed_format: str
    packed_bytes: int
    workspace_bytes: int
    output: _Layout
    def compile(self) -> None: ...
    def tune(self) -> list[tuple[str, float]]: ...

class PackedWeights:
    bytes: int
    def __init__(self, borrows_memory: bool, /) -> None: ...
    def release(self) -> bool: ...

class Norm:
    most_planes: int
    def __init__(self, x: _Layout, y: _Layout, parameter: _Layout | None, groups: int, eps: float, /) -> None: ...
    def workspace_bytes(self) -> int: ...
    def compile(self, backward: bool, /) -> None: ...
    def run(
        self,
        x: int,
        dy: int,
        result: int,
        statistics: int,
        weight: int,
        bias: int,
        dweight: int,
        dbias: int,
        workspace: int,
        stream: int,
        /,
    ) -> None: ...

class Backward:
    def __init__(
        self,
        options: Options,
        x: _Layout,
        w: _Layout,
        dy: _Layout,
        y: _Layout | None,
        preactivation: _Layout | None,
        wanted: tuple[bool, bool, bool, bool],
        float32: tuple[bool, bool],
        channels_last: bool | None,
        openmp_threads: int,
        /,
    ) -> None: ...
    def outputs(self) -> list[tuple[tuple[int, ...], tuple[int, ...], str] | None]: ...
    def info(self) -> tuple[tuple[str, str] | None, tuple[str, str] | None, int]: ...
    def compile(self) -> None: ...
    def run(
        self,
        x: int,
        w: int,
        dy: int,
        y: int,
        preactivation: int,
        dx: int,
        dw: int,
        dbias: int,
        dresidual: int,
        workspace: int,
        stream: int,
        /,
    ) -> None: ...

class Layer:
    def __init__(
        self, options: Options, framework: Any, w: Any, bias: Any, w_scale: Any, w_zero_point: Any, /
    ) -> None: ...
    def plan(self, framework: Any, x: Any, residual: Any, out: Any, /) -> Plan: ...
    def run(self, framework: Any, x: Any, residual: Any, out: Any, /) -> Any: ...

class Streamer:
    def __init__(self, layer: Layer, /) -> None: ...
    def output(
        self, x: _Layout, residual: _Layout | None, last: bool, /
    ) -> tuple[tuple[int, ...], tuple[int, ...], str]: ...
    def run(
        self,
        x: int,
        x_layout: _Layout,
        residual: int,
        residual_layout: _Layout | None,
        y: int,
        last: bool,
        openmp_threads: int,
        stream: int,
        /,
    ) -> None: ...
    def reset(self) -> None: ...

class Carafe:
    def __init__(
        self,
        kernel_size: int,
        groups: int,
        scale_factor: int,
        logits: bool,
        algorithm: str,
        x: _Layout,
        x_last: bool,
        mask: _Layout,
        mask_last: bool,
        dy: _Layout | None,
        openmp_threads: int,
        /,
    ) -> None: ...
    def outputs(self) -> list[tuple[list[int], list[int]]]: ...
    def forward(self, x: int, mask: int, y: int, stream: int, /) -> None: ...
    def backward(self, x: int, mask: int, dy: int, dx: int | None, dmask: int | None, stream: int, /) -> None: ...

class Conversion:
    def __init__(
        self,
        layout: str,
        groups: int,
        c0: int,
        shape: Sequence[int] | None,
        channels_last: bool,
        a: _Layout,
        out: _Layout | None,
        bits: int,
        openmp_threads: int,
        /,
    ) -> None: ...
    def output(self) -> tuple[list[int], list[int]]: ...
    def run(self, a: int, out: int, stream: int, /) -> None: ...

class Memory:
    def __init__(self, device: int, size: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    def export(self, layout: _Layout, /) -> object: ...

def run(
    options: Options,
    framework: Any,
    x: Any,
    w: Any,
    bias: Any,
    w_scale: Any,
    w_zero_point: Any,
    residual: Any,
    out: Any,
    kept: PackedWeights | None,
    version: int,
    /,
) -> Any: ...
def plan(
    options: Options, framework: Any, x: Any, w: Any, bias: Any, w_scale: Any, residual: Any, packs_every_call: bool, /
) -> Plan | None: ...
def stamp(tensor: Any, /) -> int | None: ...
def are_plain(*tensors: Any) -> bool: ...
def adopt_pytorch(framework: Any, torch: Any, has_cuda: bool, has_openmp: bool, /) -> None: ...
def adopt_reader(view_beside: Callable[..., Any], /) -> None: ...
def set_num_threads(count: int, /) -> None: ...
def pool_threads() -> int: ...
def adopt_openmp(library: str, /) -> bool: ...
def import_capsule(
    capsule: object, name: str, writable: bool, /
) -> tuple[int, tuple[int, ...], tuple[int, ...], str, object]: ...
def to_levels(x: int, count: int, factor: float, offset: float, out: int, openmp_threads: int, /) -> bool: ...
def byte_range(layout: _Layout, /) -> tuple[int, int]: ...
def copy(device: int, to: int, source: int, size: int, stream: int, /) -> None: ...
def wait_unless_capturing(device: int, stream: int, /) -> None: ...
