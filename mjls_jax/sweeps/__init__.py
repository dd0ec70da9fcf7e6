"""Batches of any size, on every core, device and host."""
