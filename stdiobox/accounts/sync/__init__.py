"""Changing many accounts at once: desired sets, and sealed exports."""
