"""The one layer behind `credsctl`, the `creds_*` tools and the form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from stdiobox.accounts.bindings import Bindings
from stdiobox.accounts.context import AccountStore, Actor
from stdiobox.accounts.form_links import FormLinks
from stdiobox.accounts.health import HealthWatch
from stdiobox.accounts.personal import PersonalAccounts
from stdiobox.accounts.probing import check_profile
from stdiobox.accounts.profiles import Listing, Profiles
from stdiobox.accounts.self_service import SelfService
from stdiobox.accounts.sign_ins import SignIns
from stdiobox.accounts.snapshots import Snapshots
from stdiobox.accounts.sync.apply import Sync
from stdiobox.accounts.sync.stored import DesiredSets
from stdiobox.counters import Counters
from stdiobox.egress.outbound import Outbound
from stdiobox.provider.descriptor import Provider
from stdiobox.settings import Settings
from stdiobox.store.records import AuditRow
from stdiobox.store.store import Store

if TYPE_CHECKING:
    from stdiobox.instances.supervisor import Supervisor


class Accounts:
    """The operations, grouped by job. Each answers with the JSON object that its faces show."""

    def __init__(
        self,
        store: Store,
        provider: Provider,
        settings: Settings,
        outbound: Outbound,
        supervisor: Supervisor | None = None,
        counters: Counters | None = None,
        observers: Sequence[Callable[[AuditRow], None]] = (),
    ) -> None:
        self.provider = provider
        self.context = AccountStore(
            store, provider, settings, outbound, supervisor, counters or Counters(), observers
        )
        self.oauth = self.context.oauth
        self.keyrings = self.context.keyrings
        self.personal = PersonalAccounts(self.context)
        self.self_service = SelfService(self.context, self.personal)
        self.links = FormLinks(self.context, self.self_service.live_link)
        self.sign_ins = SignIns(self.context, self.links)
        self.profiles = Profiles(self.context, self.links)
        self.listing = Listing(self.context)
        self.bindings = Bindings(self.context)
        self.snapshots = Snapshots(self.context)
        self.sync = Sync(self.context, self.links)
        self.desired = DesiredSets(self.context, self.sync)
        self.health = HealthWatch(self.context, self.self_service)

    async def check(self, actor: Actor, profile_id: str) -> dict[str, Any]:
        return await check_profile(self.context, actor, profile_id)
