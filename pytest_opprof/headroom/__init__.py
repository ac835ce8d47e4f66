"""`--opprof-headroom`: how far a step is from the hardware's limit."""
