"""Runs steps under torch.profiler."""
