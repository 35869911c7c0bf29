"""Installing a server from its lock."""
