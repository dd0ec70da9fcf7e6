"""Kernels, loops and root finders that know nothing of control."""
