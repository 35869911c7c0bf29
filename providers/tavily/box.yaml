schema_version: 1
# The server sends its key in the request's body as well, where the shield swaps nothing.
egress:
  hosts: [api.tavily.com]
fields:
  TAVILY_API_KEY: {label: API key, help_url: "https://app.tavily.com/home"}
