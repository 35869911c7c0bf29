"""Turns descriptors that have passed their schema and rules into values."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stdiobox.provider import held, oauth
from stdiobox.provider.descriptor import (
    DEFAULT_CHECK_SECONDS,
    DEFAULT_FIELD_CHARACTERS,
    Auth,
    BasicAuth,
    Check,
    Discovery,
    DiscoveryMode,
    Egress,
    Field,
    FieldType,
    HeaderAuth,
    HttpCheck,
    Naming,
    Place,
    ProgramServer,
    Provider,
    RemoteServer,
    SignRule,
    StdioServer,
    SwapRule,
    ToolCheck,
    Variant,
)

Raw = dict[str, Any]

# A held CLI may declare no checks: then logging in is the check.
LOGIN_CHECK_SECONDS = 60
_LOGIN_CHECK = ToolCheck(held.CHECK_TOOL, {}, LOGIN_CHECK_SECONDS)
_ONLY_VARIANT = {"name": "default", "fields": []}


def provider(raw: Raw, box: Raw, directory: Path) -> Provider:
    """`box` is box.yaml, and empty without one."""
    server = _server(raw["server"])
    fields = tuple(
        _field(each, box.get("fields", {}).get(each["name"], {})) for each in raw.get("fields", ())
    )
    unchecked = (_LOGIN_CHECK,) if isinstance(server, held.CliServer) else ()
    discovery = raw.get("discovery", {"mode": DiscoveryMode.MANUAL})
    return Provider(
        name=raw["name"],
        title=raw["title"],
        directory=directory,
        server=server,
        fields=fields,
        variants=tuple(
            _variant(each, fields, box, unchecked) for each in raw.get("variants", [_ONLY_VARIANT])
        ),
        naming=_naming(raw.get("tools", {})),
        discovery=Discovery(DiscoveryMode(discovery["mode"]), discovery.get("env", {})),
        identity_to_child=raw.get("identity_to_child") == "meta",
        elicitation=box.get("elicitation", False),
        progress=box.get("progress", True),
        oauth=tuple(
            oauth.entry(each, server.url if isinstance(server, RemoteServer) else "")
            for each in box.get("oauth", ())
        ),
        egress=_remote_egress(server) if isinstance(server, RemoteServer) else _egress(box.get("egress")),
    )


def _server(raw: Raw) -> StdioServer | ProgramServer | RemoteServer | held.CliServer:
    if "cli" in raw:
        return held.parse(raw["cli"])
    if "remote" in raw:
        remote = raw["remote"]
        return RemoteServer(remote["url"], _auth(remote["auth"]) if "auth" in remote else None)
    if "program" in raw:
        digest = raw["sha256"].lower() if "sha256" in raw else None
        return ProgramServer(
            raw["program"], tuple(raw.get("arguments", ())), digest, raw.get("static_env", {})
        )
    return StdioServer(raw["command"], raw["bin"], raw["lock"], raw.get("static_env", {}))


def _field(raw: Raw, more: Raw) -> Field:
    to = raw.get("to", "env")
    return Field(
        name=raw["name"],
        type=FieldType(raw["type"]),
        secret=raw["secret"],
        hint=raw["hint"],
        arg=None if to == "env" else to["arg"],
        max_length=int(raw.get("max_length", DEFAULT_FIELD_CHARACTERS)),
        label=more.get("label", ""),
        help_url=more.get("help_url", ""),
        multiline=more.get("multiline", False),
    )


def _variant(raw: Raw, fields: tuple[Field, ...], box: Raw, unchecked: tuple[Check, ...]) -> Variant:
    return Variant(
        name=raw["name"],
        title=raw.get("title") or raw["name"],
        fields=tuple(field for field in fields if field.name in raw["fields"]),
        tools=tuple(raw.get("tools", ())),
        allowed_hosts=tuple(raw.get("allowed_hosts", ())),
        checks=tuple(_check(each, box) for each in raw["checks"]) if "checks" in raw else unchecked,
    )


def _check(raw: Raw, box: Raw) -> Check:
    (check,) = raw.values()
    seconds = int(check.get("timeout_seconds", DEFAULT_CHECK_SECONDS))
    if "tool" in raw:
        return ToolCheck(check["name"], check.get("arguments", {}), seconds)
    rules = [each for each in box.get("checks", ()) if each.get("url", check["url"]) == check["url"]]
    return HttpCheck(
        method=check["method"],
        url=check["url"],
        auth=_with_schemes(_auth(check["auth"]), rules) if "auth" in check else None,
        headers=check.get("headers", {}),
        expect_status=tuple(map(int, check["expect_status"])),
        identity=check.get("identity"),
        timeout_seconds=seconds,
        require_keys=tuple(key for each in rules for key in each.get("require_keys", ())),
        require=tuple(pair for each in rules for pair in each.get("require", {}).items()),
        reject=tuple(pair for each in rules for pair in each.get("reject", {}).items()),
    )


def _with_schemes(auth: Auth, rules: list[Raw]) -> Auth:
    schemes = tuple(pair for each in rules for pair in each.get("scheme_by_prefix", {}).items())
    return replace(auth, scheme_by_prefix=schemes) if isinstance(auth, HeaderAuth) else auth


def _auth(raw: Raw) -> Auth:
    if "basic" in raw:
        return BasicAuth(*raw["basic"])
    if "bearer" in raw:
        return HeaderAuth("Authorization", "Bearer", raw["bearer"])
    header = raw["header"]
    return HeaderAuth(header["name"], header.get("scheme"), header["field"])


def _naming(raw: Raw) -> Naming:
    return Naming(
        strip_prefix=raw.get("strip_prefix", ""),
        snake=raw.get("normalize") == "snake",
        rename=raw.get("rename", {}),
        hide=tuple(raw.get("hide", ())),
    )


def _egress(raw: Raw | None) -> Egress | None:
    if raw is None:
        return None
    return Egress(
        hosts=tuple(raw.get("hosts", ())),
        swap=tuple(map(_swap_rule, raw.get("swap", ()))),
        env=raw.get("env", {}),
        sign=tuple(SignRule(**each | {"hosts": tuple(each["hosts"])}) for each in raw.get("sign", ())),
        files=raw.get("files", {}),
        shapes=raw.get("shapes", {}),
    )


def _swap_rule(raw: Raw) -> SwapRule:
    return SwapRule(
        field=raw["field"],
        to=raw["to"],
        header=raw.get("header", "" if raw.keys() & set(Place) else SwapRule.header),
        query=raw.get("query", ""),
        json=raw.get("json", ""),
        form=raw.get("form", ""),
        basic_user=raw.get("basic_user", ""),
        methods=tuple(raw.get("methods", ())),
        keep_prefixes=tuple(raw.get("keep_prefixes", ())),
    )


def _remote_egress(server: RemoteServer) -> Egress:
    if server.auth is None:
        return Egress(hosts=(server.url.partition("?")[0],), always=True)
    header = server.auth.header if isinstance(server.auth, HeaderAuth) else SwapRule.header
    return Egress(swap=(SwapRule(server.auth.field, server.url.partition("?")[0], header),), always=True)
