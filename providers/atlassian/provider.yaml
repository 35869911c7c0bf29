schema_version: 1
name: atlassian
title: Atlassian (Jira and Confluence)
server:
  command: "uvx mcp-atlassian==0.23.1"
  bin: mcp-atlassian
  lock: requirements.txt
  static_env:
    READ_ONLY_MODE: "false"
    TOOLSETS: all
    FASTMCP_SHOW_SERVER_BANNER: "false"
    FASTMCP_CHECK_FOR_UPDATES: "off"
    # Some defaults in its tool list come from sets, so the list would differ at each start.
    PYTHONHASHSEED: "0"
fields:
  - {name: JIRA_URL, type: url, secret: false, hint: "Where Jira is, such as https://example.atlassian.net"}
  - {name: JIRA_USERNAME, type: string, secret: false, hint: "The email of the Atlassian Cloud account"}
  - {name: JIRA_API_TOKEN, type: string, secret: true, hint: "An API token: id.atlassian.com, Security, API tokens"}
  - {name: JIRA_PERSONAL_TOKEN, type: string, secret: true, hint: "A personal access token from your Jira profile"}
  - {name: CONFLUENCE_URL, type: url, secret: false, hint: "Where Confluence is, such as https://example.atlassian.net/wiki"}
  - {name: CONFLUENCE_USERNAME, type: string, secret: false, hint: "The email of the Atlassian Cloud account"}
  - {name: CONFLUENCE_API_TOKEN, type: string, secret: true, hint: "An API token; it may be the one used for Jira"}
  - {name: CONFLUENCE_PERSONAL_TOKEN, type: string, secret: true, hint: "A personal access token from your Confluence profile"}
  - {name: ATLASSIAN_OAUTH_CLOUD_ID, type: string, secret: false, hint: "The cloudId that https://example.atlassian.net/_edge/tenant_info shows"}
  - {name: ATLASSIAN_OAUTH_ACCESS_TOKEN, type: string, secret: true, hint: "Signing in at Atlassian fills this. A pasted one is not refreshed."}
variants:
  - name: cloud
    title: Jira and Confluence, Atlassian Cloud
    fields: [JIRA_URL, JIRA_USERNAME, JIRA_API_TOKEN, CONFLUENCE_URL, CONFLUENCE_USERNAME, CONFLUENCE_API_TOKEN]
    allowed_hosts: ["*.atlassian.net", api.atlassian.com]
    checks:
      - http:
          method: GET
          url: "{JIRA_URL}/rest/api/2/myself"
          auth: {basic: [JIRA_USERNAME, JIRA_API_TOKEN]}
          expect_status: [200]
          identity: displayName
      - http:
          method: GET
          url: "{CONFLUENCE_URL}/rest/api/user/current"
          auth: {basic: [CONFLUENCE_USERNAME, CONFLUENCE_API_TOKEN]}
          expect_status: [200]
          identity: displayName
  - name: jira_cloud
    title: Jira, Atlassian Cloud
    fields: [JIRA_URL, JIRA_USERNAME, JIRA_API_TOKEN]
    tools: ["jira_*"]
    allowed_hosts: ["*.atlassian.net", api.atlassian.com]
    checks:
      - http:
          method: GET
          url: "{JIRA_URL}/rest/api/2/myself"
          auth: {basic: [JIRA_USERNAME, JIRA_API_TOKEN]}
          expect_status: [200]
          identity: displayName
  - name: confluence_cloud
    title: Confluence, Atlassian Cloud
    fields: [CONFLUENCE_URL, CONFLUENCE_USERNAME, CONFLUENCE_API_TOKEN]
    tools: ["confluence_*"]
    allowed_hosts: ["*.atlassian.net", api.atlassian.com]
    checks:
      - http:
          method: GET
          url: "{CONFLUENCE_URL}/rest/api/user/current"
          auth: {basic: [CONFLUENCE_USERNAME, CONFLUENCE_API_TOKEN]}
          expect_status: [200]
          identity: displayName
  - name: server
    title: Jira and Confluence, Server or Data Center
    fields: [JIRA_URL, JIRA_PERSONAL_TOKEN, CONFLUENCE_URL, CONFLUENCE_PERSONAL_TOKEN]
    checks:
      - http:
          method: GET
          url: "{JIRA_URL}/rest/api/2/myself"
          auth: {bearer: JIRA_PERSONAL_TOKEN}
          expect_status: [200]
          identity: displayName
      - http:
          method: GET
          url: "{CONFLUENCE_URL}/rest/api/user/current"
          auth: {bearer: CONFLUENCE_PERSONAL_TOKEN}
          expect_status: [200]
          identity: displayName
  - name: jira_server
    title: Jira, Server or Data Center
    fields: [JIRA_URL, JIRA_PERSONAL_TOKEN]
    tools: ["jira_*"]
    checks:
      - http:
          method: GET
          url: "{JIRA_URL}/rest/api/2/myself"
          auth: {bearer: JIRA_PERSONAL_TOKEN}
          expect_status: [200]
          identity: displayName
  - name: confluence_server
    title: Confluence, Server or Data Center
    fields: [CONFLUENCE_URL, CONFLUENCE_PERSONAL_TOKEN]
    tools: ["confluence_*"]
    checks:
      - http:
          method: GET
          url: "{CONFLUENCE_URL}/rest/api/user/current"
          auth: {bearer: CONFLUENCE_PERSONAL_TOKEN}
          expect_status: [200]
          identity: displayName
  - name: oauth
    title: Jira and Confluence, Atlassian Cloud by OAuth
    # The server calls api.atlassian.com, but turns a product on only when it has the site's address too.
    fields: [JIRA_URL, CONFLUENCE_URL, ATLASSIAN_OAUTH_CLOUD_ID, ATLASSIAN_OAUTH_ACCESS_TOKEN]
    allowed_hosts: ["*.atlassian.net", api.atlassian.com, auth.atlassian.com]
    checks:
      - http:
          method: GET
          url: "https://api.atlassian.com/ex/jira/{ATLASSIAN_OAUTH_CLOUD_ID}/rest/api/2/myself"
          auth: {bearer: ATLASSIAN_OAUTH_ACCESS_TOKEN}
          expect_status: [200]
          identity: displayName
discovery:
  mode: placeholder
  env:
    JIRA_URL: https://discovery.invalid
    JIRA_USERNAME: discovery@example.invalid
    JIRA_API_TOKEN: discovery-placeholder
    CONFLUENCE_URL: https://discovery.invalid/wiki
    CONFLUENCE_USERNAME: discovery@example.invalid
    CONFLUENCE_API_TOKEN: discovery-placeholder
