schema_version: 1
name: time
title: Time
server:
  command: "uvx mcp-server-time==2026.10.19"
  bin: mcp-server-time
  lock: requirements.txt
  static_env:
    # The tools' descriptions name the local zone, so it must not depend on the machine.
    TZ: UTC
fields:
  - name: LOCAL_TIMEZONE
    type: string
    secret: false
    hint: "The account's time zone, for example Europe/Berlin"
    to: {arg: "--local-timezone"}
    max_length: 64
variants:
  - name: default
    title: UTC
    fields: []
    checks:
      - tool: {name: get_current_time, arguments: {timezone: UTC}}
  - name: zone
    title: A time zone of its own
    fields: [LOCAL_TIMEZONE]
    checks:
      - tool: {name: get_current_time, arguments: {timezone: UTC}}
discovery:
  mode: placeholder
  env:
    LOCAL_TIMEZONE: UTC
