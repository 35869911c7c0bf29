"""The half of a held CLI that runs in the child."""
