"""The supervisor, its instances and the link to a child."""
