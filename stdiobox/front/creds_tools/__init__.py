"""The `creds_*` tools: fourteen for administrators, and two for people's own accounts."""
