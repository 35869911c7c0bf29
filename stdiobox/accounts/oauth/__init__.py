"""OAuth toward the vendor. `discovery` and `messages` know nothing of accounts or the store."""
