schema_version: 1
name: gitea
title: Gitea
server:
  command: "uvx gitea-mcp==0.5.1"
  bin: gitea-mcp
  lock: requirements.txt
  static_env:
    FASTMCP_CHECK_FOR_UPDATES: "off"
    FASTMCP_SHOW_CLI_BANNER: "false"
fields:
  - {name: GITEA_URL, type: url, secret: false, hint: "Where Gitea is, such as https://gitea.example.com"}
  - {name: GITEA_TOKEN, type: string, secret: true, hint: "An access token that may read your user, and write issues and repositories"}
variants:
  - name: token
    title: Access token
    fields: [GITEA_URL, GITEA_TOKEN]
    checks:
      - http:
          method: GET
          url: "{GITEA_URL}/api/v1/user"
          auth: {header: {name: Authorization, scheme: token, field: GITEA_TOKEN}}
          expect_status: [200]
          identity: login
discovery:
  mode: placeholder
  env:
    GITEA_URL: https://discovery.invalid
    GITEA_TOKEN: discovery-placeholder
