"""Every operation on the store, grouped by table."""

from stdiobox.store import schema
from stdiobox.store.audit import Audit
from stdiobox.store.bindings import Bindings
from stdiobox.store.documents import DesiredSets, Snapshots
from stdiobox.store.keys import Keys
from stdiobox.store.links import Links
from stdiobox.store.meta import Meta
from stdiobox.store.profiles import Profiles
from stdiobox.store.sealed import Logins, Secrets
from stdiobox.store.spent import SpentIds
from stdiobox.store.sql import Sql


class Transaction:
    def __init__(self, sql: Sql, keys: Keys) -> None:
        self.sql = sql
        # Read every time: a newer replica or credsctl may have migrated the store since it was opened.
        self.meta = Meta(sql, keys, schema.read_meta(sql))
        self.profiles = Profiles(sql, keys, self.meta)
        self.secrets = Secrets(sql, keys, self.meta)
        self.logins = Logins(sql, keys)
        self.bindings = Bindings(sql, self.meta)
        self.links = Links(sql)
        self.snapshots = Snapshots(sql)
        self.desired = DesiredSets(sql)
        self.audit = Audit(sql)
        self.spent = SpentIds(sql)

    @property
    def revision(self) -> int:
        return self.meta.revision
