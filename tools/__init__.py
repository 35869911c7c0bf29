"""Benchmark, test-bed and release helpers. Not part of the wheel."""
