"""`credsctl`: the operator's face of the accounts layer, and the store's own commands."""
