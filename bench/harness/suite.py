"""What is measured: the layers of a suite file, and the configurations to run them in."""

import codecs
import fnmatch
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OPERATORS = ("conv_transpose", "conv", "carafe")
LAYOUTS = ("channels-last", "channels-first")
# The keys of a suite's line that are followed, and those that do not change the layer.
COMMON_KEYS = {"name", "op", "x", "groups", "version", "pass", "dtype", "large", "must"}
CONV_KEYS = COMMON_KEYS | {"w", "stride", "padding", "dilation", "output_padding", "upsample"}
CARAFE_KEYS = COMMON_KEYS | {"kernel_size", "scale_factor", "logits"}
SUITE_FORM = "a suite is UTF-8 text with one whole JSON object on each line"
# The limits of the command's own reader.
MOST_BYTES, MOST_LINES, MOST_LINE_BYTES = 64 << 20, 100_000, 1 << 20
# For each precision mode: how tensors are stored, and the bound on the relative error.
PRECISIONS = {
    "fp32": ("float32", 1e-5),
    "tf32": ("float32", 1e-3),
    "mixed": ("float32", 1e-3),
    "fp16": ("float16", 1e-3),
    "bf16": ("bfloat16", 5e-3),
    "int8": ("int8", 0.0),
}
# For each pass: whether it gives the input gradient, and the weight gradient.
PASSES = {
    "forward": (False, False),
    "input_gradient": (True, False),
    "weight_gradient": (False, True),
    "gradients": (True, True),
}


@dataclass(frozen=True)
class Config:
    precision: str
    layout: str
    step: str = "forward"

    @classmethod
    def parse(cls, text: str, default_layout: str, step: str = "forward") -> "Config":
        precision, _, layout = text.lower().partition("/")
        if precision not in PRECISIONS or (layout and layout not in LAYOUTS):
            raise ValueError(
                f"precision is {text!r}, but must be one of {', '.join(PRECISIONS)}, "
                f"optionally followed by /{LAYOUTS[0]} or /{LAYOUTS[1]}"
            )
        if precision == "int8" and step != "forward":
            raise ValueError(f"precision is {text!r}, but {step} needs floating-point tensors")
        return cls(precision, layout or default_layout, step)

    def __str__(self) -> str:
        return f"{self.precision}/{self.layout}" + (f"/{self.step}" if self.backward else "")

    @property
    def backward(self) -> bool:
        return self.step != "forward"

    @property
    def dtype(self) -> str:
        return PRECISIONS[self.precision][0]

    @property
    def bound(self) -> float:
        return PRECISIONS[self.precision][1]

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels-last"


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    x: tuple[int, ...]
    w: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    upsample: tuple[int, ...] = ()  # nearest upsampling of x before a convolution

    @property
    def transposed(self) -> bool:
        return self.op == "conv_transpose"

    @property
    def y(self) -> tuple[int, ...]:
        extents = []
        inputs = [extent * scale for extent, scale in zip(self.x[2:], self.upsample or (1, 1, 1), strict=False)]
        axes = zip(inputs, self.w[2:], self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        for extent, kernel, stride, padding, dilation, extra in axes:
            reach = (kernel - 1) * dilation + 1 - 2 * padding
            extents.append((extent - 1) * stride + reach + extra if self.transposed else (extent - reach) // stride + 1)
        return (self.x[0], self.w[1] * self.groups if self.transposed else self.w[0], *extents)

    @property
    def flops(self) -> int:
        pixels = (self.x if self.transposed else self.y)[2:]
        return 2 * self.x[0] * math.prod(pixels) * math.prod(self.w)

    @property
    def elements(self) -> int:
        """Of the input, the weights and the output together."""
        return math.prod(self.x) + math.prod(self.w) + math.prod(self.y)

    @property
    def geometry(self) -> dict[str, Any]:
        """The options that tilefold and torch.nn.functional share."""
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        return options | ({"output_padding": self.output_padding} if self.transposed else {})

    @property
    def options(self) -> dict[str, Any]:
        return self.geometry | ({"upsample": self.upsample} if self.upsample else {})

    def __str__(self) -> str:
        return f"x {self.x} w {self.w} " + " ".join(f"{key} {value}" for key, value in self.options.items())


@dataclass(frozen=True)
class CarafeLayer:
    name: str
    x: tuple[int, ...]
    kernel_size: int
    groups: int
    scale_factor: int
    op: str = "carafe"

    @property
    def y(self) -> tuple[int, ...]:
        return (*self.x[:2], *(extent * self.scale_factor for extent in self.x[2:]))

    @property
    def mask(self) -> tuple[int, ...]:
        return (self.x[0], self.groups * self.kernel_size**2, *self.y[2:])

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y) * self.kernel_size**2

    @property
    def elements(self) -> int:
        return math.prod(self.x) + math.prod(self.mask) + math.prod(self.y)

    def __str__(self) -> str:
        return f"x {self.x} kernel_size {self.kernel_size} groups {self.groups} scale_factor {self.scale_factor}"


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern is part of the name or, with wildcards, the whole of it."""
    return any(each.lower() in name.lower() or fnmatch.fnmatchcase(name.lower(), each.lower()) for each in patterns)


def _integers(entry: dict[str, Any], key: str, least: int, count: int = 0, default: int = 0) -> tuple[int, ...]:
    value = entry.get(key, default) if count else entry[key]
    values = value if isinstance(value, list) else [value]
    values = values * count if count and len(values) == 1 else values
    values = [int(each) if isinstance(each, float) and each.is_integer() else each for each in values]
    if any(type(each) is not int or each < least for each in values) or (count and len(values) != count):
        raise ValueError(f"{key} is {value!r}, but needs {count or 'only'} integers of at least {least}")
    return tuple(values)


def _layer(entry: dict[str, Any]) -> Layer:
    x, w = _integers(entry, "x", 1), _integers(entry, "w", 1)
    rank = len(x) - 2
    if not 1 <= rank <= 3 or len(w) != len(x):
        raise ValueError(f"x is {list(x)} and w is {list(w)}, but both need 2 channel axes and 1 to 3 spatial axes")
    return Layer(
        str(entry["name"]),
        entry["op"],
        x,
        w,
        stride=_integers(entry, "stride", 1, rank, 1),
        padding=_integers(entry, "padding", 0, rank),
        dilation=_integers(entry, "dilation", 1, rank, 1),
        output_padding=_integers(entry, "output_padding", 0, rank),
        groups=_integers(entry, "groups", 1, 1, 1)[0],
        upsample=_integers(entry, "upsample", 1, rank) if "upsample" in entry else (),
    )


def _carafe_layer(entry: dict[str, Any]) -> CarafeLayer:
    x = _integers(entry, "x", 1)
    if len(x) != 4:
        raise ValueError(f"x is {list(x)}, but needs 4 axes")
    if entry.get("logits"):
        raise ValueError("logits is given, but only `tilefold bench` times that")
    defaults = {"kernel_size": 5, "groups": 1, "scale_factor": 2}
    size, groups, scale = (_integers(entry, key, 1, 1, default)[0] for key, default in defaults.items())
    return CarafeLayer(str(entry["name"]), x, size, groups, scale)


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A null counts as a missing key, as it does in a table saved as JSON."""
    for key, count in Counter(key.lower() for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return {key.lower(): value for key, value in pairs if value is not None}


def _lines_of(path: Path) -> list[bytes]:
    with path.open("rb") as file:
        text = file.read(MOST_BYTES + 1)
    if len(text) > MOST_BYTES:
        raise ValueError(f"{path} has more than {MOST_BYTES} bytes, which is the most that a suite may have")
    if max(text.count(end, 0, -1) for end in (b"\n", b"\r")) > MOST_LINES:
        raise ValueError(f"{path} has more than {MOST_LINES} lines, which is the most that a suite may have")
    return text.splitlines()


def read_suite(path: Path, patterns: Sequence[str] = ()) -> list[Layer | CarafeLayer]:
    """The layers whose name or operator matches."""
    layers: dict[str, Layer | CarafeLayer] = {}
    for number, line in enumerate(_lines_of(path), 1):
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line or line.startswith((b"#", b"//")):
            continue
        try:
            if len(line) > MOST_LINE_BYTES:
                raise ValueError(f"the line has {len(line)} bytes, but may have at most {MOST_LINE_BYTES}")
            entry = json.loads(line, object_pairs_hook=_fields)
            if not isinstance(entry, dict):
                raise ValueError("a line must be a JSON object")
            entry = {"name": f"line{number}"} | entry
            if entry.get("version", 1) != 1:
                raise ValueError(f"version is {entry['version']!r}, but must be 1")
            name, op = str(entry["name"]), str(entry["op"]).lower()
            if any(each < " " for each in name):
                raise ValueError(f"name is {name!r}, but must have no control characters")
            if op not in OPERATORS:
                raise ValueError(f"op is {op!r}, but must be conv, conv_transpose or carafe")
            if patterns and op not in patterns and not matches(name, [p for p in patterns if p not in OPERATORS]):
                continue
            if others := sorted(entry.keys() - (CARAFE_KEYS if op == "carafe" else CONV_KEYS)):
                raise ValueError(f"{others[0]} is given, but is not a key that compare.py follows for {op}")
            if str(entry.get("pass", "forward")).lower() != "forward":
                raise ValueError("pass is given, but compare.py takes the pass from its own options")
            if name in layers:
                raise ValueError(f"name is {name!r}, but an earlier layer has that name")
            layers[name] = _carafe_layer(entry) if op == "carafe" else _layer(entry | {"op": op})
        except KeyError as error:
            raise ValueError(f"{path}:{number}: {error} is missing") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}:{number}: not valid JSON at column {error.colno}; {SUITE_FORM}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}:{number}: {error}") from None
    if not layers:
        raise ValueError(f"{path} has no layer" + (f" that matches {' or '.join(patterns)}" if patterns else ""))
    return list(layers.values())
