"""The event model, its readers and the Chrome writer."""
