"""Keeps the inner tensors of a training call channels-last, where no code of the model can tell."""
