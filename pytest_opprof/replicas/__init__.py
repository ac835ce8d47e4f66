"""Further pytest processes, which confirm a verdict and take turns in pairs."""
