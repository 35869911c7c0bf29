"""The subkeys of `BOX_STORE_KEY`, and sealing with them."""

import hashlib
import hmac
import os
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from stdiobox.secret import Secret

SALT_BYTES = 16
SUBKEY_BYTES = 32
NONCE_BYTES = 12
KEY_ID_CHARACTERS = 8
SUB_HASH_CHARACTERS = 16


@dataclass(frozen=True, slots=True)
class Sealed:
    nonce: bytes
    ciphertext: bytes
    key_id: str

    def columns(self) -> dict[str, object]:
        return {"nonce": self.nonce, "ciphertext": self.ciphertext, "key_id": self.key_id}


class Keys:
    def __init__(self, store_key: Secret, salt: bytes) -> None:
        self._store_key = store_key
        self.salt = salt
        self._cipher = AESGCM(self.derive("profile-secrets"))
        self._audit_sub = self.derive("audit-sub")
        self.form_csrf = self.derive("form-csrf")
        self.sync_confirm = self.derive("sync-confirm")
        self.check = hmac.digest(self.derive("key-check"), b"stdio-box key check", hashlib.sha256).hex()
        self.id = self.check[:KEY_ID_CHARACTERS]

    def derive(self, use: str) -> bytes:
        hkdf = HKDF(SHA256(), SUBKEY_BYTES, self.salt, info=f"stdio-box/{use}/v1".encode())
        return hkdf.derive(self._store_key.reveal().encode(errors="surrogateescape"))

    def sub_hash(self, sub: str) -> str:
        """What logs carry in place of a subject."""
        digest = hmac.digest(self._audit_sub, sub.encode(errors="surrogatepass"), "sha256")
        return digest.hex()[:SUB_HASH_CHARACTERS]

    def seal(self, plaintext: bytes, place: str) -> Sealed:
        """`place` is the additional data: the result opens nowhere else."""
        nonce = os.urandom(NONCE_BYTES)
        return Sealed(nonce, self._cipher.encrypt(nonce, plaintext, place.encode()), self.id)

    def open(self, sealed: Sealed, place: str) -> bytes | None:
        """None when the row was sealed with another key, moved or damaged."""
        if sealed.key_id != self.id:
            return None
        try:
            return self._cipher.decrypt(sealed.nonce, sealed.ciphertext, place.encode())
        except (InvalidTag, ValueError, TypeError):
            return None
