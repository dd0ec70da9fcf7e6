"""Policies that trust the nominal chain."""
