"""Renderers. They show what the judge decided and decide nothing."""
