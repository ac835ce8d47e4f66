"""`--opprof-benchmarks`: stands in for pytest-benchmark."""
