"""The sealed store: one set of operations over SQLite or PostgreSQL."""
