"""Finds what differs between two sets of counted work."""
