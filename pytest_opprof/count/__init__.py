"""From a trace to counts."""
