"""The baseline files: their format, their folder, and which one serves."""
