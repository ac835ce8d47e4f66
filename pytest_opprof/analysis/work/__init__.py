"""Counts what one step does: operators, FLOPs, memory and syncs."""
