"""From two sets of counts to the operators and lines behind a change."""
