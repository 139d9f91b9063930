"""Sparse operators in plain PyTorch, and the point cloud networks built on them."""
