"""The event model, and its readers and writer."""
