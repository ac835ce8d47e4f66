"""Runs steps under the clock, without the profiler."""
