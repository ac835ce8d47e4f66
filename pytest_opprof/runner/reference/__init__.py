"""The old side of a pair: finding its code, running it, and taking turns with it."""
