"""Flags, configuration keys and the marker."""
