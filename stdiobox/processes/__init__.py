"""Spawners, slots, confinement and the installer."""
