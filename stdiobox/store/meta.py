"""The rows of `meta` that change: the revision, and which key the store belongs to."""

from stdiobox.store.keys import Keys
from stdiobox.store.sql import Replaced, Sql, unavailable


class Meta:
    """As of one transaction."""

    def __init__(self, sql: Sql, keys: Keys, rows: dict[str, str]) -> None:
        if bytes.fromhex(rows["store_salt"]) != keys.salt:
            # Whatever this process sealed now, no other could open.
            raise unavailable(
                "it was replaced by another while this process ran", "Restart the box.", Replaced
            )
        self._sql = sql
        self._keys = keys
        self._raised = False
        self.revision = int(rows["revision"])
        self.key_check = rows["key_check"]

    def raise_revision(self) -> None:
        """Tell every box that its view of profiles, secrets and bindings is out of date."""
        if not self._raised:
            self._raised = True
            self.revision += 1
            self._sql.run("UPDATE meta SET value = ? WHERE key = 'revision'", str(self.revision))

    def adopt_key(self) -> None:
        if self.key_check != self._keys.check:
            self.key_check = self._keys.check
            self._sql.run("UPDATE meta SET value = ? WHERE key = 'key_check'", self.key_check)
            self.raise_revision()
