"""Lets the code that Inductor writes call the kernels without PyTorch's dispatcher, a quarter of a call's host time."""

from contextlib import suppress
from typing import Any

from torch._inductor.virtualized import V


def _write_call(node: Any, _: Any) -> None:
    node.python_kernel_name = node.python_kernel_name.rpartition(".")[0] + ".direct"  # set in _ops/registered.py
    V.graph.wrapper_code.generate_fallback_kernel(node)


def register() -> None:
    with suppress(ImportError):  # an earlier PyTorch, which goes through the dispatcher
        from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen

        for name in ("_forward.default", "_forward.scaled", "_backward.default"):
            CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.tilefold.{name}"] = CustomCodegen(python=_write_call)
