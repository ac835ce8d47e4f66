"""Names of the ranges that recording adds to a trace and analysis reads back."""

STEP = "opprof::step"
SITE = "opprof::site "
PROFILER_STEP = "ProfilerStep#"
PAUSED = "opprof::paused"
PADDING = "opprof::padding"
WAITING = "opprof::waiting for threads"
# Stands for a launch in a trace that has no runtime calls to rely on.
IMPLIED_LAUNCH = "torch_to_npu"
UNANSWERED_LAUNCH = "Launch of a lost Kernel"
COMPILED_REGION = "Torch-Compiled Region"
SITE_ARG = "site"
GRAPH_BREAK_ARG = "graph break"
