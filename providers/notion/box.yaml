schema_version: 1
egress:
  swap:
    - {field: NOTION_TOKEN, to: "https://api.notion.com/v1"}
