"""Records a model's PyTorch calls as it runs, and runs them as fused graphs. docs/architecture.md has the design."""
