"""Paired runs: this checkout against another, alternating steps on one core or device."""
