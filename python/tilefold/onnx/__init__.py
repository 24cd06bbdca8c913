"""Runs unchanged ONNX models faster on the CPU, as an execution provider of ONNX Runtime 1.23 or later."""

from tilefold.onnx._provider import library_path, register, session
from tilefold.onnx._report import report

__all__ = ["library_path", "register", "report", "session"]
