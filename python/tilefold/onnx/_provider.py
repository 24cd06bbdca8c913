"""Finds the plugin, tells ONNX Runtime of it, and makes sessions that use it."""

import operator
import os
import threading
from pathlib import Path
from typing import Any

from tilefold import _core, _system

NAME, CPU = "TilefoldExecutionProvider", "CPUExecutionProvider"

Model = str | bytes | os.PathLike[str]

_registering = threading.Lock()


def library_path() -> str:
    """The plugin's file, which `RegisterExecutionProviderLibrary` takes in any of ONNX Runtime's languages."""
    # An editable install keeps what it built apart from the sources.
    return str(Path(_core.__file__).with_name("onnx") / _system.ONNX_PLUGIN)


def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError("tilefold.onnx needs ONNX Runtime: run pip install onnxruntime") from error
    if _version(onnxruntime) < (1, 23):
        raise ImportError(f"onnxruntime is {onnxruntime.__version__}, but tilefold.onnx needs 1.23 or later")
    return onnxruntime


def _version(onnxruntime: Any) -> tuple[int, ...]:
    return tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def _devices(name: str = NAME) -> list[Any]:
    return [device for device in runtime().get_ep_devices() if device.ep_name == name]


def register() -> None:
    """Makes "TilefoldExecutionProvider" known to ONNX Runtime in this process. Calling it again does nothing."""
    with _registering:
        if not _devices():
            runtime().register_execution_provider_library(NAME, library_path())


def _count(name: str, value: int, most: int) -> str:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    if not 1 <= value <= most:
        raise ValueError(f"{name} is {value}, but must be from 1 to {most}")
    return str(operator.index(value))


def session(model: Model, sess_options: Any = None, *, memory_limit: int | None = None) -> Any:
    """An `onnxruntime.InferenceSession` in which tilefold runs the convolutions and what lies around them.

    `model` is a path or a model's bytes. `memory_limit` bounds, in bytes, what each of tilefold's regions allocates in
    a run, its outputs included.
    """
    onnxruntime = runtime()
    sess_options = onnxruntime.SessionOptions() if sess_options is None else sess_options
    if not isinstance(sess_options, onnxruntime.SessionOptions):
        raise TypeError(f"sess_options is {sess_options!r}, but must be an onnxruntime.SessionOptions")
    if path := sess_options.optimized_model_filepath:
        raise ValueError(
            f"sess_options.optimized_model_filepath is {path!r}, but must be empty: ONNX Runtime cannot save the nodes "
            "of a plugin. Save the model from a plain session"
        )
    options = {} if memory_limit is None else {"memory_limit": _count("memory_limit", memory_limit, 2**63 - 1)}
    if threads := sess_options.intra_op_num_threads:
        options["threads"] = str(threads)
    register()
    # With a fallback, a session that fails would quietly be made again without tilefold.
    if _version(onnxruntime) >= (1, 25):
        return onnxruntime.InferenceSession(model, sess_options, [(NAME, options), CPU], enable_fallback=False)
    if sess_options.has_providers():
        raise ValueError("sess_options already has providers, but before onnxruntime 1.25 each session needs new ones")
    sess_options.add_provider_for_devices(_devices(), options)
    sess_options.add_provider_for_devices(_devices(CPU), {})
    return onnxruntime.InferenceSession(model, sess_options, enable_fallback=False)
