"""Profiles, bindings, routing, checks, links and sync."""
