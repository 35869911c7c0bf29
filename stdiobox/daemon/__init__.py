"""Wiring the rooms together: start, drain, signals, health and status."""
