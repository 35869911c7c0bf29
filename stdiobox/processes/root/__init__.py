"""All that stays root. It imports little, and only the standard library: every line here needs review."""
