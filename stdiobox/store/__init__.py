"""SQL, sealing and migrations."""
