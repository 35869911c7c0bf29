-- A store of format 1, written from the layout and not by this program. Its key is in support/stores.py.
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO meta VALUES ('schema_version', '1'), ('revision', '7'), ('created_at', '2026-01-02T03:04:05Z'),
  ('store_salt', '000102030405060708090a0b0c0d0e0f'),
  ('key_check', 'f8683929cba5eab1d48e8ce2bbac6401ceab254001ce85ca15e59da85e7a3fe1');
CREATE TABLE profiles (id TEXT PRIMARY KEY, provider TEXT NOT NULL, name TEXT NOT NULL, variant TEXT NOT NULL,
  description TEXT, state TEXT NOT NULL, public_fields TEXT NOT NULL, version INTEGER NOT NULL,
  created_at TEXT NOT NULL, created_by TEXT NOT NULL, rotated_at TEXT, rotated_by TEXT, last_check_at TEXT,
  last_check_ok INTEGER, last_check_identity TEXT);
INSERT INTO profiles VALUES ('echo/team', 'echo', 'team', 'token', 'Équipe', 'ready', '{"ORG":"acme"}', 3,
  '2026-01-02T03:04:05Z', 'cli:credsctl', NULL, NULL, '2026-01-02T03:04:05Z', 1, 'Ann');
CREATE TABLE profile_secrets (profile_id TEXT NOT NULL, version INTEGER NOT NULL, nonce BLOB NOT NULL,
  ciphertext BLOB NOT NULL, key_id TEXT NOT NULL, created_at TEXT NOT NULL, PRIMARY KEY (profile_id, version));
INSERT INTO profile_secrets VALUES ('echo/team', 3, X'6465666768696a6b6c6d6e6f',
  X'a12e07c431aaaec27dbc343bc65f707f14795421e3fb3b86380ccea8235ac3cd3eefc3b9f3bfb49695',
  'f8683929', '2026-01-02T03:04:05Z');
CREATE TABLE bindings (provider TEXT NOT NULL, subject TEXT NOT NULL, profile_id TEXT NOT NULL,
  position INTEGER, created_at TEXT NOT NULL, created_by TEXT NOT NULL,
  UNIQUE (provider, subject), UNIQUE (provider, position));
INSERT INTO bindings VALUES ('echo', 'role:editor', 'echo/team', 1, '2026-01-02T03:04:05Z', 'cli:credsctl'),
  ('echo', 'default', 'echo/team', NULL, '2026-01-02T03:04:05Z', 'cli:credsctl');
CREATE TABLE form_links (token_hash TEXT PRIMARY KEY, profile_id TEXT NOT NULL, purpose TEXT NOT NULL,
  pending_public_fields TEXT, expires_at TEXT NOT NULL, consumed_at TEXT, attempts INTEGER NOT NULL,
  created_by TEXT NOT NULL, created_at TEXT NOT NULL);
CREATE TABLE audit (id INTEGER PRIMARY KEY, at TEXT NOT NULL, event TEXT NOT NULL, sub TEXT, jti TEXT,
  tool TEXT, profile_id TEXT, tier TEXT, outcome TEXT NOT NULL, code TEXT, duration_ms INTEGER, detail TEXT);
INSERT INTO audit VALUES (41, '2026-01-02T03:04:05Z', 'call', 'ann@example.com', 'j1', 'echo', 'echo/team',
  'role', 'ok', NULL, 12, NULL);
CREATE TABLE status (body TEXT NOT NULL);
