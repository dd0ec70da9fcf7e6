"""Saving and loading. docs/files.md gives the formats."""
