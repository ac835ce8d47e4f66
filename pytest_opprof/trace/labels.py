"""Names of the ranges that recording adds to a trace and analysis reads back."""

STEP = "opprof::step"
PAUSED = "opprof::paused"
COMPILED_REGION = "Torch-Compiled Region"
GRAPH_BREAK_ARG = "graph break"
