"""The old side: its commit, its checkout, its packages and its imports."""
