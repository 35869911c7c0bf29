"""Which children run: one serving child a profile, within the limit, with backoff after a failure."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import count
from weakref import WeakValueDictionary

import trio

from stdiobox import logs
from stdiobox.budgets import AtOnce
from stdiobox.instances import host_faults
from stdiobox.instances.instance import Instance, InstanceState, InstanceView, ReadyChild, unavailable
from stdiobox.instances.mcp_client import ToolCall
from stdiobox.instances.rules import MAX_FAILED_STARTS, Backoff
from stdiobox.instances.seats import Seats
from stdiobox.instances.spares import Spares
from stdiobox.instances.starter import Starter, StartFailed
from stdiobox.instances.turns import Turns
from stdiobox.instances.waiter import Waiter
from stdiobox.processes.children import CannotStart
from stdiobox.provider import snapshot
from stdiobox.provider.account import Account
from stdiobox.provider.catalog import Catalog
from stdiobox.refusals import Refusal
from stdiobox.store.records import AuditRow
from stdiobox.store.store import Store
from stdiobox.tasks import background
from stdiobox.wire.extras import Entry

IDLE_PASS_SECONDS = 30
REVISION_WATCH_SECONDS = 2
ONE_OFFS_AT_ONCE = 4
ONE_OFFS_AN_ACCOUNT = 2
DRAINING_AN_ACCOUNT = 4
# So many children that are being stopped, or BOX_MAX_INSTANCES if that is more, are outside the limit.
DYING_AT_ONCE = 16
ONE_OFF_WAIT_SECONDS = 30
# The tool lists are compared after the first call, so as not to delay it, or after this long.
DRIFT_DELAY_SECONDS = 1

# Gives the revision, and the edition of each of those profiles that can still be used.
Editions = Callable[[set[str]], Awaitable[tuple[int, Mapping[str, str]]]]

log = logs.get("instances")


class Supervisor:
    def __init__(
        self,
        nursery: trio.Nursery,
        starter: Starter,
        catalog: Catalog,
        record: Callable[[AuditRow], None],
        store: Store | None = None,
    ) -> None:
        self._nursery = nursery
        self._starter = starter
        self._catalog = catalog
        self._record = record
        self._store = store
        self._counters = starter.counters
        self.limit = starter.settings.max_instances
        self._serving: dict[str, Instance] = {}
        # Those too that drain or are being stopped.
        self._alive: set[Instance] = set()
        self._backoffs: dict[str, Backoff] = {}
        # A child that crashed, or is one too many of those that die, holds its own until it is gone.
        self._processes = trio.Semaphore(self.limit)
        self._queue_seconds = starter.settings.queue_seconds
        self.seats = Seats(self.limit, self._serving, self._evict, queues=self._queue_seconds > 0)
        self.spares = Spares(starter)
        self._turns: WeakValueDictionary[tuple[str, str], Turns] = WeakValueDictionary()
        self._stopping = False
        self._one_offs = trio.Semaphore(ONE_OFFS_AT_ONCE)
        self._own_one_offs = AtOnce(ONE_OFFS_AN_ACCOUNT)
        self._generations = count(1)

    async def call(self, account: Account, call: ToolCall, waiter: Waiter | None = None) -> bytes:
        """The raw result, masked. Raises Refusal."""
        waiter = waiter or Waiter()
        while True:
            if waiter.is_behind:
                await waiter.catch_up()
            instance = self._instance_for(account) or await self._wait_for_seat(account, waiter)
            with instance:
                running = instance.running or await instance.ready()
                if not instance.turns.take_now(waiter.caller):
                    await instance.wait_for_turn(waiter)
                try:
                    account = (
                        await waiter.route_again(instance.account) if waiter.is_stale else instance.account
                    )
                    if instance.serves(account) and not waiter.is_behind:
                        return await instance.call(running, call)
                finally:
                    instance.turns.give_back(waiter.caller)
                    # Most servers never answer a cancelled call, and could then never ask a question again.
                    if running.client.is_mute and instance in self._serving.values():
                        self._retire(instance)

    @asynccontextmanager
    async def turn(self, account: Account, waiter: Waiter) -> AsyncIterator[Account]:
        """For a call that needs no child. Gives the account that is the call's when its turn has come."""
        while True:
            if waiter.is_behind:
                await waiter.catch_up()
            if not (turns := self._turns_of(account)).take_now(waiter.caller):
                await waiter.wait_for_turn(turns)
            try:
                account = await waiter.route_again(account) if waiter.is_stale else account
                if turns is self._turns_of(account) and not waiter.is_behind:
                    yield account
                    return
            finally:
                turns.give_back(waiter.caller)

    async def probe(self, account: Account) -> InstanceView:
        """Start the child now, whatever went wrong before. A Refusal has the tail of its stderr."""
        await account.keyring.renew()
        if account.profile not in self._serving:
            self._backoffs.pop(account.profile, None)
        instance = self._instance_for(account) or await self._wait_for_seat(account, Waiter())
        with instance:
            await self._compare_tools(instance, await instance.ready())
            return self._view(instance)

    @asynccontextmanager
    async def one_off(self, account: Account) -> AsyncIterator[ReadyChild]:
        """A child of its own for a check or a snapshot. It serves no caller."""
        await account.keyring.renew()
        own = self._own_one_offs.of(account.profile)
        with ExitStack() as held:
            with trio.move_on_after(ONE_OFF_WAIT_SECONDS) as waiting:
                for room in (own, self._one_offs):
                    await room.acquire()
                    held.callback(room.release)
            if waiting.cancelled_caught:
                raise _exhausted("Too many checks or snapshots are running already.", "Try again shortly.")
            async with self._starter.start(account, next(self._generations)) as running:
                yield running

    def view(self, profile: str) -> InstanceView | None:
        if (instance := self._serving.get(profile)) is not None:
            return self._view(instance)
        if (backoff := self._backoffs.get(profile)) is not None and (
            backoff.gave_up or backoff.not_before > trio.current_time()
        ):
            return InstanceView(
                InstanceState.FAILED if backoff.gave_up else InstanceState.BACKOFF, restarts=backoff.restarts
            )
        return next((self._view(each) for each in self._alive if each.account.profile == profile), None)

    def views(self) -> dict[str, InstanceView]:
        return {profile: view for profile in sorted(self.profiles()) if (view := self.view(profile))}

    def profiles(self) -> set[str]:
        """Those with a child, or with a failure on record."""
        return {instance.account.profile for instance in self._alive} | self._backoffs.keys()

    def forget(self, profile: str) -> None:
        """Stop its children at once, draining ones too."""
        for instance in self._alive:
            if instance.account.profile == profile:
                self._stop(instance, "profile_gone")
        self._backoffs.pop(profile, None)

    def stop_all(self) -> None:
        """For good: calls that wait, and later ones, are refused."""
        self._stopping = True
        self.seats.dismiss()
        self.spares.end("The box is shutting down.")
        for instance in self._alive:
            self._stop(instance, "shutdown")

    def reconcile(self, asked: set[str], revision: int, editions: Mapping[str, str]) -> None:
        """Follow the store. `editions` has those of the `asked` profiles that could run at `revision`."""
        for profile in asked:
            instance, edition = self._serving.get(profile), editions.get(profile)
            if instance is not None and instance.account.revision > revision:
                continue
            if edition is None:
                self.forget(profile)
            elif instance is not None and instance.account.edition != edition:
                self._retire(instance)
            elif (backoff := self._backoffs.get(profile)) is not None and backoff.edition != edition:
                del self._backoffs[profile]

    async def follow_store(self, revision: Callable[[], Awaitable[int]], editions: Editions) -> None:
        """Stop the children of profiles that were changed elsewhere, by `credsctl` or another replica."""
        seen = None
        while True:
            await trio.sleep(REVISION_WATCH_SECONDS)
            with suppress(Refusal):
                # A child may start for an account that was read just before the last look.
                state = await revision(), {each.generation for each in self._alive}
                if state != seen and (profiles := self.profiles()):
                    self.reconcile(profiles, *await editions(profiles))
                seen = state

    async def stop_idle_forever(self) -> None:
        while True:
            await trio.sleep(IDLE_PASS_SECONDS)
            cutoff = trio.current_time() - self._starter.settings.idle_seconds
            for instance in list(self._serving.values()):
                if not instance.users and instance.last_used < cutoff:
                    self._stop(instance, "idle")

    def _turns_of(self, account: Account) -> Turns:
        """They last for as long as an instance or a call holds on to them."""
        return self._turns.setdefault((account.profile, account.edition), Turns(account.profile))

    async def _wait_for_seat(self, account: Account, waiter: Waiter) -> Instance:
        while (seconds := self._queue_seconds - waiter.queued_seconds) > 0:
            with self.seats.place(account.profile) as called:
                began = trio.current_time()
                with trio.move_on_after(seconds):
                    await called.wait()
                if not called.is_set():
                    break
                waiter.queued_seconds += trio.current_time() - began
                account = await waiter.route_again(account)
                if instance := self._instance_for(account):
                    return instance
        waited = f" None gave way within {self._queue_seconds} seconds." if self._queue_seconds else ""
        raise _exhausted(
            f"All {self.limit} instances of this box have a call in flight.{waited}",
            "Try again shortly, or ask the operator to raise BOX_MAX_INSTANCES.",
        )

    def _instance_for(self, account: Account) -> Instance | None:
        """None when there is no seat. Nothing here waits, so twenty callers at once find one instance."""
        if self._stopping:
            raise unavailable("The box is shutting down.", 1)
        if (instance := self._serving.get(account.profile)) is not None:
            current = instance.account
            if current.edition == account.edition:
                if not self._holds_replaced_secret(instance):
                    return instance
            elif current.revision > account.revision:
                # Routed just before a rotation: the newer child serves it, if it offers the same tools.
                if current.variant == account.variant:
                    return instance
                raise unavailable(f"The account {account.profile} has just been changed.", 1)
            self._retire(instance)
        backoff = self._backoffs.get(account.profile)
        if backoff is None or backoff.edition != account.edition:
            backoff = Backoff(account.edition)
        if backoff.gave_up or backoff.not_before > trio.current_time():
            raise _held_back(account.profile, backoff)
        # A successor inherits its seat.
        if instance is None and not self.seats.take(account.profile):
            return None
        self._backoffs[account.profile] = backoff
        self._serving[account.profile] = instance = Instance(
            account, next(self._generations), self._turns_of(account)
        )
        self._alive.add(instance)
        self._nursery.start_soon(self._live, instance, backoff)
        return instance

    def _holds_replaced_secret(self, instance: Instance) -> bool:
        """A refreshed token reaches a child through the shield. Without a swap rule it takes a new child."""
        given, present = instance.secrets_at_start, instance.account.keyring.present
        return given is not present and any(
            given.get(name) != present.get(name)
            for name in self._starter.shield.unswapped(self._starter.provider)
        )

    def _evict(self, instance: Instance) -> None:
        self._counters.instance_evictions_total += 1
        self._stop(instance, "evicted")

    def _stop(self, instance: Instance, reason: str) -> None:
        """Its successor does not wait for it to die."""
        self._withdraw(instance)
        dying = sum(each.state is InstanceState.STOPPING and not each.holds_process for each in self._alive)
        instance.stop(reason)
        if dying < max(DYING_AT_ONCE, self.limit):
            self._release_process(instance)

    def _retire(self, instance: Instance) -> None:
        """Let its calls finish. Its successor does not wait for that."""
        if not instance.users:
            self._stop(instance, "replaced")
            return
        self._withdraw(instance)
        instance.draining = True
        self._release_process(instance)
        profile = instance.account.profile
        old = [each for each in self._alive if each.draining and each.account.profile == profile]
        for each in sorted(old, key=lambda each: each.generation)[:-DRAINING_AN_ACCOUNT]:
            each.stop("replaced")

    def _withdraw(self, instance: Instance, *, failed: bool = False) -> None:
        instance.stay()
        profile = instance.account.profile
        if self._serving.get(profile) is instance:
            del self._serving[profile]
            if not failed:
                self._backoffs.pop(profile, None)

    def _release_process(self, instance: Instance) -> None:
        if instance.holds_process:
            instance.holds_process = False
            self._processes.release()

    async def _live(self, instance: Instance, backoff: Backoff) -> None:
        """An instance from start to end. Nothing that goes wrong in it reaches the nursery."""
        failed = partial(self._start_failed, instance, backoff)
        try:
            with instance.scope:
                await self._processes.acquire()
                instance.holds_process = True
                if instance.draining:
                    self._release_process(instance)
                async with self.spares.start(instance, self._store, failed) as running:
                    await self._serve(instance, running, backoff)
        except StartFailed:
            pass  # `failed` has told the callers, who need not wait for a hung child to be killed.
        except Exception as error:
            failed(error)
        finally:
            self._withdraw(instance)
            self._alive.remove(instance)
            self._release_process(instance)
            instance.fail_waiters(unavailable("The server was stopped before it had started.", 1))
            log.info("instance_stopped", **_labels(instance), reason=instance.stop_reason or "shutdown")

    async def _serve(self, instance: Instance, running: ReadyChild, backoff: Backoff) -> None:
        began = trio.current_time()
        backoff.started()
        instance.started(running)
        self._counters.instance_starts_total += 1
        self._note(instance, "instance_started", slot=running.slot.number, pid=running.pid)
        async with trio.open_nursery() as tasks:
            tasks.start_soon(running.keep_pinging)
            tasks.start_soon(self._look_for_drift, instance, running)
            await running.client.closed.wait()
            # The callers have their refusal, and the next one may come before the child is gone.
            backoff.crashed(trio.current_time(), trio.current_time() - began)
            self._withdraw(instance, failed=True)
            instance.state, instance.stop_reason = InstanceState.STOPPING, "crashed"
            self._counters.instance_crashes_total += 1
            self._note(instance, "instance_crashed", running.client.reason)
            tasks.cancel_scope.cancel()

    def _start_failed(self, instance: Instance, backoff: Backoff, error: Exception) -> None:
        is_hosts = isinstance(error, OSError | CannotStart)
        if not isinstance(error, Refusal):
            log.bug("instance_error", error, **_labels(instance))
            error = StartFailed("The box's log says where it went wrong.", [])
        instance.state, instance.stop_reason = InstanceState.STOPPING, instance.stop_reason or "start_failed"
        if error.code == "instances_exhausted":
            instance.fail_waiters(error)
            return
        if short := host_faults.shortage(self._starter.spawner.run_dir, error.stderr_tail or []):
            error.message += f" {short}"
        if short or is_hosts:
            backoff.host_failed(trio.current_time())
        elif error.code == "provider_install_failed":
            backoff.crashed(trio.current_time(), ran_seconds=0)
        else:
            backoff.start_failed(trio.current_time())
        self._withdraw(instance, failed=True)
        self._note(instance, "instance_start_failed", error)
        told = _held_back(instance.account.profile, backoff, f"{error.message} ")
        told.stderr_tail = error.stderr_tail or []
        instance.fail_waiters(told)

    async def _look_for_drift(self, instance: Instance, running: ReadyChild) -> None:
        with trio.move_on_after(DRIFT_DELAY_SECONDS):
            await instance.used_once.wait()
        if instance.tools is None:
            with suppress(Refusal):
                await self._compare_tools(instance, running)

    async def _compare_tools(self, instance: Instance, running: ReadyChild) -> None:
        # A server may list only what its account's variant can use.
        def usable(entry: Entry) -> bool:
            return instance.account.variant.allows(entry["name"])

        try:
            instance.tools = len(tools := await running.list_tools())
            pinned, live = (list(filter(usable, each)) for each in (self._catalog.listed, tools))
            if self._catalog.pinned is not None:
                pinned += snapshot.labelled(self._catalog.pinned.only(usable))
                live += snapshot.labelled((await running.list_extras()).only(usable))
        except Refusal as refusal:
            log.warning("tools_list_failed", **_labels(instance), reason=refusal.message)
            raise
        if found := snapshot.drift(pinned, live):
            instance.drift = snapshot.Drift(
                *(tuple(map(running.mask.text, names)) for names in asdict(found).values())
            )
            log.warning("tools_snapshot_drift", **_labels(instance), **asdict(instance.drift))

    def _note(self, instance: Instance, event: str, fault: Refusal | None = None, /, **more: object) -> None:
        profile = instance.account.profile
        if fault is None:
            log.info(event, **_labels(instance), **more)
        else:
            tail = {} if fault.stderr_tail is None else {"stderr_tail": fault.stderr_tail}
            log.warning(event, **{**fault.extra, **tail, **_labels(instance), "reason": fault.message})
        self._record(AuditRow("instance", "error" if fault else "ok", profile_id=profile, code=event))

    def _view(self, instance: Instance) -> InstanceView:
        backoff = self._backoffs.get(instance.account.profile)
        return instance.view(backoff.restarts if backoff else 0)


@asynccontextmanager
async def open_supervisor(
    starter: Starter, catalog: Catalog, record: Callable[[AuditRow], None], store: Store | None = None
) -> AsyncIterator[Supervisor]:
    """Leaving it stops every child."""
    async with background() as nursery:
        supervisor = Supervisor(nursery, starter, catalog, record, store)
        nursery.start_soon(supervisor.stop_idle_forever)
        nursery.start_soon(supervisor.seats.usher_forever)
        nursery.start_soon(supervisor.spares.keep_forever)
        yield supervisor


def _labels(instance: Instance) -> dict[str, object]:
    return {"profile": instance.account.profile, "generation": instance.generation}


def _held_back(profile: str, backoff: Backoff, cause: str = "") -> Refusal:
    if backoff.gave_up:
        return Refusal(
            "instance_failed",
            f"{cause}The server for {profile} failed to start {MAX_FAILED_STARTS} times in a row.",
            "Ask an administrator to run creds_check on this account, or to rotate it.",
        )
    seconds = max(1, math.ceil(backoff.not_before - trio.current_time()))
    return unavailable(f"{cause}The server for {profile} is waiting to be restarted.", seconds)


def _exhausted(message: str, hint: str) -> Refusal:
    return Refusal("instances_exhausted", message, hint, retryable=True)
