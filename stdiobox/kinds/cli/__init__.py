"""Held CLIs: command-line tools that keep a login."""
