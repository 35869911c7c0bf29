"""Those who call in: MCP over HTTP, the form, the `creds_*` tools and the operations listener."""
