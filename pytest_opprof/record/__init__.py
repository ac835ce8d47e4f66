"""Runs steps under the clock and the profiler. The only package that knows torch."""
