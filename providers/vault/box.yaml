schema_version: 1
fields:
  VAULT_ADDR: {label: Vault address}
  USERNAME: {label: User name}
  PASSWORD: {label: Password}
