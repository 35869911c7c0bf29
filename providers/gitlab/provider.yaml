schema_version: 1
name: gitlab
title: GitLab
server:
  command: "npx -y @zereight/mcp-gitlab@2.1.64"
  bin: mcp-gitlab
  lock: package-lock.json
  static_env:
    GITLAB_DISABLE_VERSION_CHECK: "true"
fields:
  - {name: GITLAB_API_URL, type: url, secret: false, hint: "One API address, such as https://gitlab.com/api/v4"}
  - {name: GITLAB_PERSONAL_ACCESS_TOKEN, type: string, secret: true, hint: "An access token with the scope api or read_api"}
variants:
  - name: token
    title: Access token
    fields: [GITLAB_API_URL, GITLAB_PERSONAL_ACCESS_TOKEN]
    checks:
      - http:
          method: GET
          url: "{GITLAB_API_URL}/user"
          auth: {bearer: GITLAB_PERSONAL_ACCESS_TOKEN}
          expect_status: [200]
          identity: username
tools:
  # It turns on more tools while the server runs, and callers only ever see the snapshot.
  hide: [discover_tools]
discovery:
  mode: placeholder
  env:
    GITLAB_API_URL: https://discovery.invalid/api/v4
    GITLAB_PERSONAL_ACCESS_TOKEN: discovery-placeholder
