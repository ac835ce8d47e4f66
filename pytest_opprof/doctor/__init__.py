"""`opprof doctor`: runs the real plugin on steps whose answers are known."""
