"""Calls on tensors by PyTorch's rules: autograd, autocast, tracing, and what is left to PyTorch. No modules here."""
