schema_version: 1
egress:
  swap:
    - {field: NOTION_TOKEN, to: "https://api.notion.com/v1"}
fields:
  NOTION_TOKEN: {label: Integration secret, help_url: "https://www.notion.so/profile/integrations"}
