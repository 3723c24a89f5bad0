"""Attention on one device: one seam that takes a packed batch, and the kernels behind it."""
