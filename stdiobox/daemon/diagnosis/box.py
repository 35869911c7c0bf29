"""Whether the settings, providers, cache, isolation, shield and store let a box serve."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from stdiobox.accounts import fixed_fields
from stdiobox.daemon.diagnosis import Diagnosis, Level, callers
from stdiobox.egress.outbound import Outbound
from stdiobox.egress.shield import shortfalls
from stdiobox.kinds import kind_of
from stdiobox.processes import needs, owners
from stdiobox.processes.install import installer
from stdiobox.processes.root import confinement, uids
from stdiobox.provider.catalog import load_catalog
from stdiobox.provider.descriptor import Provider
from stdiobox.provider.served import load_settings, served_providers
from stdiobox.refusals import Refusal
from stdiobox.settings import PENDING_BASE_URL, SLOT_UIDS, ConfigError, Settings, unknown_names
from stdiobox.store import damage
from stdiobox.store.sqlite import FILE_NAME
from stdiobox.store.store import Store


def examine(
    open_store: Callable[[], Store], read_token: Callable[[], str], *, wants_token: bool
) -> Iterator[Diagnosis]:
    for name, nearest in unknown_names(os.environ):
        yield Diagnosis("settings", Level.WARN, f"{name} is not a setting.", f"Did you mean {nearest}?")
    check, cure = "settings", "Set it in the box's environment; the other checks wait for that."
    try:
        settings = load_settings(os.environ)
        yield from _settings(settings)
        check, cure = (
            "provider",
            "Check BOX_PROVIDER_DIR; `stdio-box validate-provider DIR` checks a directory.",
        )
        selection = served_providers(settings, check=load_catalog)
        check, cure = "settings", "Set it in the box's environment; docs/people.md explains these."
        for provider in selection.providers:
            fixed_fields.require_sound(provider, settings.of(provider.name))
    except ConfigError as error:
        yield from (Diagnosis(check, Level.FAIL, problem, cure) for problem in error.problems)
        return
    check, cure = "provider", "Mend it; `stdio-box validate-provider DIR` checks a directory."
    for name, problems in selection.broken.items():
        yield from (Diagnosis(check, Level.FAIL, f"{name}: {problem}", cure) for problem in problems)
    for provider in selection.providers:
        yield Diagnosis(
            check, Level.OK, f"{provider.name} publishes {len(load_catalog(provider).tools)} tools."
        )
        yield from _named(settings, provider, [_cache(settings.of(provider.name), provider)])
    yield (isolation := _isolation())
    yield from _passwd(SLOT_UIDS[0] if isolation.verdict is Level.OK else os.geteuid())
    for provider in selection.providers:
        shield = _shield(settings.of(provider.name), provider, isolated=isolation.verdict is Level.OK)
        yield from _named(settings, provider, shield)
    yield from callers.examine(settings, selection, read_token, wants_token=wants_token)
    # Last, because opening the store gives up root.
    yield from _store(settings, open_store)


def _named(settings: Settings, provider: Provider, findings: Iterable[Diagnosis]) -> Iterator[Diagnosis]:
    for each in findings:
        yield replace(each, message=f"{provider.name}: {each.message}") if settings.providers else each


def _settings(settings: Settings) -> Iterator[Diagnosis]:
    """Raises ConfigError for what a start would refuse only later."""
    Outbound(settings)
    owners.check_dedicated("BOX_RUN_DIR", settings.run_dir)
    yield Diagnosis("settings", Level.OK, "All are present and acceptable.")
    risks = {
        "The public URL is pending, so no form can be opened.": (
            settings.public_base_url == PENDING_BASE_URL,
            "Set BOX_PUBLIC_BASE_URL, or enter accounts with `credsctl profile import`.",
        ),
        "Tokens may be sent without TLS.": (settings.allow_http_urls, "Unset BOX_ALLOW_HTTP_URLS."),
        "Debugging is on.": (settings.debug, "Unset BOX_DEBUG in production."),
    }
    yield from (Diagnosis("settings", Level.WARN, risk, cure) for risk, (on, cure) in risks.items() if on)


def _cache(settings: Settings, provider: Provider) -> Diagnosis:
    try:
        if (recipe := kind_of(provider, settings).recipe()) is None:
            return Diagnosis("cache", Level.OK, "There is nothing to install.")
    except Refusal as refusal:
        return Diagnosis("cache", Level.FAIL, f"{refusal.code}: {refusal.message}", refusal.hint)
    tree = installer.tree_of(recipe, settings.cache_dir)
    if os.path.exists(tree / installer.COMPLETE):
        return Diagnosis("cache", Level.OK, f"The server is installed in {tree}.")
    if not os.access(next(filter(os.path.exists, tree.parents)), os.W_OK):
        cure = "Name a writable directory in BOX_CACHE_DIR."
        return Diagnosis("cache", Level.FAIL, f"The server cannot be installed into {tree}.", cure)
    cure = "The first start installs it and needs the package index; `stdio-box install` does it now."
    return Diagnosis("cache", Level.WARN, "The server is not installed yet.", cure)


def _isolation() -> Diagnosis:
    try:
        for uid in (owners.WRAPPER_UID, uids.PROBE_UID):
            owners.check_reach(uid, owners.our_code())
    except owners.OutOfReach as reason:
        fault, _, cure = str(reason).partition(". ")
        return Diagnosis("isolation", Level.WARN, f"shared_uid: {fault}.", f"{cure}.")
    except owners.NoIsolation as reason:
        cure = "Start `stdio-box launch` as root, with the default capabilities."
        return Diagnosis("isolation", Level.WARN, f"shared_uid: {reason}.", cure)
    return Diagnosis("isolation", Level.OK, "per_slot_uid: `stdio-box launch` gives each child its own uid.")


def _passwd(uid: int) -> Iterator[Diagnosis]:
    if not needs.has_passwd_entry(uid):
        message = f"Children run as uid {uid}, which has no passwd entry. Some servers need one."
        yield Diagnosis("isolation", Level.WARN, message, f"If yours does, {needs.passwd_cure(uid)}.")


def _shield(settings: Settings, provider: Provider, *, isolated: bool) -> Iterator[Diagnosis]:
    faults = shortfalls(settings, provider, can_confine=confinement.available(), isolated=isolated)
    verdict = Level.FAIL if settings.shield == "required" else Level.WARN
    for fault, cure in faults.items():
        yield Diagnosis("shield", verdict, f"Not in full force: {fault}.", cure)
    if not faults:
        yield Diagnosis(
            "shield", Level.OK, "enforced: children hold placeholders and reach only their vendor."
        )


def _store(settings: Settings, open_store: Callable[[], Store]) -> Iterator[Diagnosis]:
    if not settings.store_url and not os.path.exists(settings.data_dir / FILE_NAME):
        if os.access(next(filter(os.path.exists, (settings.data_dir / FILE_NAME).parents)), os.W_OK):
            yield Diagnosis("store", Level.OK, f"The first start creates it in {settings.data_dir}.")
        else:
            cure = "Run as the directory's owner, or name another in BOX_DATA_DIR."
            yield Diagnosis("store", Level.FAIL, f"{settings.data_dir} is not writable.", cure)
        return
    try:
        with open_store() as store:
            with store.write():
                pass
            damage.check(store)
            yield Diagnosis("store", Level.OK, "It opens for writing, and no page is damaged.")
            matches = store.key_state == "ok"
    except Refusal as refusal:
        yield Diagnosis("store", Level.FAIL, refusal.message, refusal.hint)
        return
    if matches:
        yield Diagnosis("key", Level.OK, "BOX_STORE_KEY opens the store's secrets.")
    else:
        cure = "Restore the old key, run `credsctl store rekey`, or enter the secrets again."
        yield Diagnosis("key", Level.FAIL, "BOX_STORE_KEY is not the key that sealed the secrets.", cure)
