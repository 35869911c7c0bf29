"""Check a box's settings, provider, store, key, cache, isolation and shield, and say how to mend each.

Run it with the box's environment and as the user that starts the box, for example with
`docker compose exec SERVICE stdio-box doctor`. It starts no child and calls no vendor.
With BOX_AUTH=oidc it also judges an access token on stdin, and says why the box would refuse it.

Exit status: 0 when the box can serve, 1 when a check fails.
"""

import argparse
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace

from stdiobox.accounts import fixed_fields
from stdiobox.cli import doctor_identity
from stdiobox.cli.credsctl.session import Session
from stdiobox.cli.findings import Finding, Verdict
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one object: ok, findings")
    parser.add_argument(
        "--token",
        nargs="?",
        const="-",
        metavar="-",
        type=_only_stdin,
        help="judge an access token from stdin",
    )


def _only_stdin(text: str) -> str:
    if text != "-":
        raise argparse.ArgumentTypeError("give the token on stdin; other users can read a command line")
    return text


def run(args: argparse.Namespace) -> int:
    findings = list(_examine(wants_token=bool(args.token)))
    ok = all(finding.verdict is not Verdict.FAIL for finding in findings)
    if args.json:
        print(json.dumps({"ok": ok, "findings": list(map(asdict, findings))}))
    else:
        for finding in findings:
            print(f"{finding.verdict:5} {finding.check:10} {finding.message}")
            if finding.cure:
                print(f"{'':16} {finding.cure}")
    return 0 if ok else 1


def _examine(*, wants_token: bool) -> Iterator[Finding]:
    for name, nearest in unknown_names(os.environ):
        yield Finding("settings", Verdict.WARN, f"{name} is not a setting.", f"Did you mean {nearest}?")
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
        yield from (Finding(check, Verdict.FAIL, problem, cure) for problem in error.problems)
        return
    check, cure = "provider", "Mend it; `stdio-box validate-provider DIR` checks a directory."
    for name, problems in selection.broken.items():
        yield from (Finding(check, Verdict.FAIL, f"{name}: {problem}", cure) for problem in problems)
    for provider in selection.providers:
        yield Finding(
            check, Verdict.OK, f"{provider.name} publishes {len(load_catalog(provider).tools)} tools."
        )
        yield from _named(settings, provider, [_cache(settings.of(provider.name), provider)])
    yield (isolation := _isolation())
    yield from _passwd(SLOT_UIDS[0] if isolation.verdict is Verdict.OK else os.geteuid())
    for provider in selection.providers:
        shield = _shield(settings.of(provider.name), provider, isolated=isolation.verdict is Verdict.OK)
        yield from _named(settings, provider, shield)
    yield from doctor_identity.examine(settings, selection, wants_token=wants_token)
    # Last, because opening the store gives up root.
    yield from _store(settings)


def _named(settings: Settings, provider: Provider, findings: Iterable[Finding]) -> Iterator[Finding]:
    for each in findings:
        yield replace(each, message=f"{provider.name}: {each.message}") if settings.providers else each


def _settings(settings: Settings) -> Iterator[Finding]:
    """Raises ConfigError for what a start would refuse only later."""
    Outbound(settings)
    owners.check_dedicated("BOX_RUN_DIR", settings.run_dir)
    yield Finding("settings", Verdict.OK, "All are present and acceptable.")
    risks = {
        "The public URL is pending, so no form can be opened.": (
            settings.public_base_url == PENDING_BASE_URL,
            "Set BOX_PUBLIC_BASE_URL, or enter accounts with `credsctl profile import`.",
        ),
        "Tokens may be sent without TLS.": (settings.allow_http_urls, "Unset BOX_ALLOW_HTTP_URLS."),
        "Debugging is on.": (settings.debug, "Unset BOX_DEBUG in production."),
    }
    yield from (Finding("settings", Verdict.WARN, risk, cure) for risk, (on, cure) in risks.items() if on)


def _cache(settings: Settings, provider: Provider) -> Finding:
    try:
        if (recipe := kind_of(provider, settings).recipe()) is None:
            return Finding("cache", Verdict.OK, "There is nothing to install.")
    except Refusal as refusal:
        return Finding("cache", Verdict.FAIL, f"{refusal.code}: {refusal.message}", refusal.hint)
    tree = installer.tree_of(recipe, settings.cache_dir)
    if os.path.exists(tree / installer.COMPLETE):
        return Finding("cache", Verdict.OK, f"The server is installed in {tree}.")
    if not os.access(next(filter(os.path.exists, tree.parents)), os.W_OK):
        cure = "Name a writable directory in BOX_CACHE_DIR."
        return Finding("cache", Verdict.FAIL, f"The server cannot be installed into {tree}.", cure)
    cure = "The first start installs it and needs the package index; `stdio-box install` does it now."
    return Finding("cache", Verdict.WARN, "The server is not installed yet.", cure)


def _isolation() -> Finding:
    try:
        for uid in (owners.WRAPPER_UID, uids.PROBE_UID):
            owners.check_reach(uid, owners.our_code())
    except owners.Unreachable as reason:
        fault, _, cure = str(reason).partition(". ")
        return Finding("isolation", Verdict.WARN, f"shared_uid: {fault}.", f"{cure}.")
    except owners.NoIsolation as reason:
        cure = "Start `stdio-box launch` as root, with the default capabilities."
        return Finding("isolation", Verdict.WARN, f"shared_uid: {reason}.", cure)
    return Finding("isolation", Verdict.OK, "per_slot_uid: `stdio-box launch` gives each child its own uid.")


def _passwd(uid: int) -> Iterator[Finding]:
    if not needs.has_passwd_entry(uid):
        message = f"Children run as uid {uid}, which has no passwd entry. Some servers need one."
        yield Finding("isolation", Verdict.WARN, message, f"If yours does, {needs.passwd_cure(uid)}.")


def _shield(settings: Settings, provider: Provider, *, isolated: bool) -> Iterator[Finding]:
    faults = shortfalls(settings, provider, can_confine=confinement.available(), isolated=isolated)
    verdict = Verdict.FAIL if settings.shield == "required" else Verdict.WARN
    for fault, cure in faults.items():
        yield Finding("shield", verdict, f"Not in full force: {fault}.", cure)
    if not faults:
        yield Finding(
            "shield", Verdict.OK, "enforced: children hold placeholders and reach only their vendor."
        )


def _store(settings: Settings) -> Iterator[Finding]:
    if not settings.store_url and not os.path.exists(settings.data_dir / FILE_NAME):
        if os.access(next(filter(os.path.exists, (settings.data_dir / FILE_NAME).parents)), os.W_OK):
            yield Finding("store", Verdict.OK, f"The first start creates it in {settings.data_dir}.")
        else:
            cure = "Run as the directory's owner, or name another in BOX_DATA_DIR."
            yield Finding("store", Verdict.FAIL, f"{settings.data_dir} is not writable.", cure)
        return
    try:
        with Session(os.environ, as_json=False).open_store() as store:
            with store.write():
                pass
            damage.check(store)
            yield Finding("store", Verdict.OK, "It opens for writing, and no page is damaged.")
            matches = store.key_state == "ok"
    except Refusal as refusal:
        yield Finding("store", Verdict.FAIL, refusal.message, refusal.hint)
        return
    if matches:
        yield Finding("key", Verdict.OK, "BOX_STORE_KEY opens the store's secrets.")
    else:
        cure = "Restore the old key, run `credsctl store rekey`, or enter the secrets again."
        yield Finding("key", Verdict.FAIL, "BOX_STORE_KEY is not the key that sealed the secrets.", cure)
