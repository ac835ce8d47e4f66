"""Baseline files and the machine key."""
