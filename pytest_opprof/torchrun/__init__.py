"""Tests under torchrun: every rank measures, and rank 0 judges and writes."""
