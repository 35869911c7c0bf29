# An example to merge into the door's policy, printed by `stdio-box policy-example`.
# Roles list their tools because time_* would also let them manage everyone's accounts.
version: "2.0.0"
default_deny: true
roles:
  time_reader:
    description: "Time: the tools that the server marks as read-only"
    allow:
      - time_get_current_time
      - time_convert_time
      - time_creds_whoami
      - time_creds_providers
  time_writer:
    description: "Time: every tool of the server"
    allow:
      - time_get_current_time
      - time_convert_time
      - time_creds_whoami
      - time_creds_providers
  time_box_admin:
    description: "Time: manages everyone's accounts in the box"
    allow:
      - time_creds_*
critical_tools:
  - time_creds_profile_create
  - time_creds_profile_rotate
  - time_creds_profile_delete
  - time_creds_bind
  - time_creds_unbind
  - time_creds_desired_set
  - time_creds_sync
requires_human_identity:
  - time_creds_profile_create
  - time_creds_profile_rotate
  - time_creds_profile_delete
  - time_creds_bind
  - time_creds_unbind
  - time_creds_desired_set
  - time_creds_sync
