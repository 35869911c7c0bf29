# A role is a group, spelled as in the identity provider's tokens. The box reads this again when it changes.
# Beware of a pattern such as gitlab_*: it would also let people manage everyone's accounts.
version: "2.0.0"
default_deny: true
roles:
  staff:
    description: Read with an account of their own
    allow:
      - time_get_current_time
      - time_convert_time
      - notion_get_*
      - notion_retrieve_*
      - notion_post_search
      - gitlab_get_*
      - gitlab_list_*
      - gitlab_search_*
      - "*_creds_whoami"
      - "*_creds_connect"
      - "*_creds_disconnect"
  box-admins:
    description: Manage everyone's accounts
    allow: ["*_creds_*"]
requires_human_identity:
  - "*_creds_profile_*"
  - "*_creds_bind"
  - "*_creds_unbind"
  - "*_creds_desired_set"
  - "*_creds_sync"
