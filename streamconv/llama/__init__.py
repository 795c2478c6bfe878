"""The model: its weights, its settings and its forward pass."""
