schema_version: 1
name: yandex-wiki
title: Yandex Wiki
server:
  command: "uvx ya-wiki-mcp==0.3.1"
  bin: ya-wiki-mcp
  lock: requirements.txt
  static_env:
    FASTMCP_SHOW_SERVER_BANNER: "false"
    FASTMCP_CHECK_FOR_UPDATES: "off"
fields:
  - {name: YA_WIKI_TOKEN, type: string, secret: true, hint: "An OAuth token with access to Yandex Wiki"}
  - {name: YA_WIKI_ORG_ID, type: string, secret: false, hint: "The ID of the Yandex Cloud organization", max_length: 64}
variants:
  - name: token
    title: OAuth token
    fields: [YA_WIKI_TOKEN, YA_WIKI_ORG_ID]
    checks:
      - http:
          method: GET
          url: https://api.wiki.yandex.net/v1/users/me
          auth:
            header: {name: Authorization, scheme: OAuth, field: YA_WIKI_TOKEN}
          headers: {X-Cloud-Org-Id: "{YA_WIKI_ORG_ID}"}
          expect_status: [200]
          identity: username
tools:
  # These read any local file and write into the installed package.
  hide: [prompts_list, prompts_get, prompts_add, prompts_add_from_file, prompts_remove]
discovery:
  mode: placeholder
  env:
    YA_WIKI_TOKEN: discovery-placeholder
    YA_WIKI_ORG_ID: discovery-placeholder
