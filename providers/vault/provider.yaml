schema_version: 2
name: vault
title: HashiCorp Vault
server:
  cli:
    program: vault
    env:
      VAULT_ADDR: "{VAULT_ADDR}"
      CHECKPOINT_DISABLE: "1"
    login:
      argv: [login, -no-print, -method=userpass, "username={USERNAME}", "password=-"]
      stdin: "{PASSWORD}"
    health:
      argv: [read, -field=ttl, auth/token/lookup-self]
    session_files: [.vault-token]
    operations:
      - name: kv_put
        description: Store a file under a key.
        argv: [kv, put, "kv/{key}", "value=@{file}"]
        params:
          key: &key {type: text, pattern: "^[a-z0-9_-]+$", max_length: 64}
          file: {type: input_file, description: "Text in UTF-8."}
      - name: kv_get
        description: Return the text that is stored under a key.
        read_only: true
        argv: [kv, get, -field=value, "kv/{key}"]
        params:
          key: *key
        max_output_bytes: 1048576
      - name: kv_list
        description: List the keys, as JSON.
        read_only: true
        argv: [kv, list, -format=json, kv/]
      - name: kv_delete
        description: Delete what is stored under a key.
        argv: [kv, delete, "kv/{key}"]
        params:
          key: *key
      - name: snapshot_save
        description: Save a snapshot of the server's integrated storage to a file.
        argv: [operator, raft, snapshot, save, "{file}"]
        params:
          file: {type: output_file}
        max_output_bytes: 8388608
fields:
  - {name: VAULT_ADDR, type: url, secret: false, hint: "The server's address, for example https://vault.example.com:8200"}
  - {name: USERNAME, type: string, secret: false, hint: "A user of the userpass auth method"}
  - {name: PASSWORD, type: string, secret: true, hint: "That user's password"}
variants:
  - name: userpass
    title: User name and password
    fields: [VAULT_ADDR, USERNAME, PASSWORD]
