"""Lines, JSON-RPC, eras, SSE and HTTP. Knows nothing of accounts."""
