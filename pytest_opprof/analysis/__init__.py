"""Pure functions from traces to figures, and from two sets of figures to differences."""
