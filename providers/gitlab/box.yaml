schema_version: 1
egress:
  swap:
    - {field: GITLAB_PERSONAL_ACCESS_TOKEN, to: "{GITLAB_API_URL}"}
