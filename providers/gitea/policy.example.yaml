# An example to merge into the door's policy, printed by `stdio-box policy-example`.
# Roles list their tools because gitea_* would also let them manage everyone's accounts.
version: "2.0.0"
default_deny: true
roles:
  gitea_reader:
    description: "Gitea: the tools that the server marks as read-only"
    allow:
      - gitea_read_file
      - gitea_list_issues
      - gitea_get_issue
      - gitea_list_branches
      - gitea_list_pull_requests
      - gitea_get_pull_request
      - gitea_list_releases
      - gitea_list_repos
      - gitea_list_labels
      - gitea_list_milestones
      - gitea_get_server_version
      - gitea_get_server_info
      - gitea_creds_whoami
      - gitea_creds_providers
  gitea_writer:
    description: "Gitea: every tool of the server"
    allow:
      - gitea_read_file
      - gitea_create_branch
      - gitea_commit_changes
      - gitea_create_pr
      - gitea_create_issue
      - gitea_list_issues
      - gitea_get_issue
      - gitea_update_issue
      - gitea_add_comment
      - gitea_list_branches
      - gitea_list_pull_requests
      - gitea_get_pull_request
      - gitea_add_comment_on_pr
      - gitea_merge_pr
      - gitea_list_releases
      - gitea_create_release
      - gitea_list_repos
      - gitea_list_labels
      - gitea_list_milestones
      - gitea_get_server_version
      - gitea_get_server_info
      - gitea_creds_whoami
      - gitea_creds_providers
  gitea_box_admin:
    description: "Gitea: manages everyone's accounts in the box"
    allow:
      - gitea_creds_*
critical_tools:
  - gitea_creds_profile_create
  - gitea_creds_profile_rotate
  - gitea_creds_profile_delete
  - gitea_creds_bind
  - gitea_creds_unbind
  - gitea_creds_desired_set
  - gitea_creds_sync
  - gitea_commit_changes
  - gitea_update_issue
  - gitea_merge_pr
requires_human_identity:
  - gitea_creds_profile_create
  - gitea_creds_profile_rotate
  - gitea_creds_profile_delete
  - gitea_creds_bind
  - gitea_creds_unbind
  - gitea_creds_desired_set
  - gitea_creds_sync
