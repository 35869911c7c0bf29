schema_version: 1
egress:
  swap:
    - {field: JIRA_API_TOKEN, to: "{JIRA_URL}"}
    - {field: JIRA_PERSONAL_TOKEN, to: "{JIRA_URL}"}
    - {field: CONFLUENCE_API_TOKEN, to: "{CONFLUENCE_URL}"}
    - {field: CONFLUENCE_PERSONAL_TOKEN, to: "{CONFLUENCE_URL}"}
  env:
    # On a redirect to any other host the server looks the name up itself, and it has no DNS.
    MCP_ALLOWED_URL_DOMAINS: "{JIRA_URL.host},{CONFLUENCE_URL.host}"
