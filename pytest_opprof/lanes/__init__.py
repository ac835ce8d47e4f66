"""Reads a device's timeline: pauses, overlap, findings and stragglers."""
