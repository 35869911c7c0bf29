"""The real servers, each with its shipped box.yaml, against a loopback vendor."""

import base64
import json
import os
import re
import shutil
from pathlib import Path

import psutil
import pytest

from stdiobox.counters import Counters
from stdiobox.daemon.spawning import open_spawner
from stdiobox.egress.shield import open_shield
from stdiobox.instances.mcp_client import ToolCall
from stdiobox.instances.starter import Starter
from stdiobox.processes.children import Slots
from stdiobox.provider.account import Account
from stdiobox.provider.loading import find_provider, load_provider
from stdiobox.secret import Secret
from stdiobox.settings import Settings
from support.box import Box
from support.child_memory import places_holding
from support.shielded import resolver
from support.web_vendor import CompanyProxy, Vendor, write_ca
from tools import testbed

TOKEN = "Real0Token1For2The3Vendor"
USER = "ann@example.com"
BASIC = base64.b64encode(f"{USER}:{TOKEN}".encode()).decode()
WORDS = "from the vendor"


def answer(exchange):
    """One reply that each server can parse. It echoes the credential, as a careless vendor would."""
    said = f"{WORDS}: {exchange.headers['Authorization']}"
    if "/issue/OLD-1" in exchange.path:
        exchange.reply(status=302, headers={"Location": exchange.path.replace("OLD-1", "AB-1")})
    elif exchange.path == "/api/graphql":
        exchange.reply({"data": {"ciCatalogResources": {"nodes": [{"name": said}]}}})
    elif "/rest/api/2/field" in exchange.path:
        exchange.reply([])
    else:
        about = {"id": 1, "key": "AB-1", "name": said, "title": said, "username": "ann", "state": "active"}
        found = [{"id": "1", "name": said, "title": said, "url": "https://a.test", "content": said}]
        exchange.reply(about | {"fields": {"summary": said}, "results": found})


def launched(home, name, shield):
    """A box for a copy of the provider that lacks `allowed_hosts`, so that it may point at loopback."""
    directory = home / name
    shutil.copytree(find_provider(name), directory)
    descriptor = directory / "provider.yaml"
    descriptor.write_text(re.sub(r" *allowed_hosts: .*\n", "", descriptor.read_text()))
    env = {"BOX_COMMAND": load_provider(directory).server.command, "BOX_SHIELD": shield}
    env |= {"BOX_CA_FILE": write_ca(home), "BOX_ALLOW_PRIVATE_URLS": "true"}
    env |= {"BOX_CACHE_DIR": testbed.ROOT / "launched", "PATH": f"{testbed.node24()}:{os.environ['PATH']}"}
    return Box(home, provider_dir=directory, argv=["launch"], bin=testbed.system_box(), env=env)


def said(box, tool, **arguments):
    result = box.call(tool, arguments)
    assert not result.get("isError") and WORDS in str(result), (result, box.log()[-3000:])


def newest_child(box):
    children = [p for p in psutil.Process(box.process.pid).children(recursive=True) if p.uids().real >= 20000]
    return max(children, key=psutil.Process.create_time).pid


def check_header_alone(vendor, *credentials):
    assert {seen.headers["Authorization"] for seen in vendor.seen} == set(credentials)
    for seen in vendor.seen:
        assert "boxph" not in seen.text()
    vendor.seen.clear()


def test_mcp_atlassian_works_with_basic_and_bearer_and_never_holds_the_token(home):
    with Vendor(answer) as vendor, launched(home, "atlassian", "required") as box:
        urls = {"JIRA_URL": vendor.url, "CONFLUENCE_URL": f"{vendor.url}/wiki"}
        users = {"JIRA_USERNAME": USER, "CONFLUENCE_USERNAME": USER}
        for profile, kind, more, credential in (
            ("atlassian/cloud", "API", users, f"Basic {BASIC}"),
            ("atlassian/server", "PERSONAL", {}, f"Bearer {TOKEN}"),
        ):
            tokens = {f"{product}_{kind}_TOKEN": TOKEN for product in ("JIRA", "CONFLUENCE")}
            box.account(profile, "default", **urls, **tokens, **more)
            said(box, "jira_get_issue", issue_key="AB-1")
            said(box, "confluence_get_labels", page_id="1")
            check_header_alone(vendor, credential)
            assert places_holding(newest_child(box), [TOKEN, BASIC]) == set()
            assert places_holding(newest_child(box), ["boxph"]) >= {"environment", "memory"}
    assert [each["reason"] for each in box.events("egress_") + box.events("proxy_")] == []


@pytest.mark.parametrize(("shield", "holding"), [("required", set()), ("off", {"environment", "memory"})])
def test_the_gitlab_server_holds_the_token_only_with_the_shield_off(home, shield, holding):
    with Vendor(answer) as vendor, launched(home, "gitlab", shield) as box:
        fields = {"GITLAB_API_URL": f"{vendor.url}/api/v4", "GITLAB_PERSONAL_ACCESS_TOKEN": TOKEN}
        box.account("gitlab/team", "default", **fields)
        said(box, "get_project", project_id="group/project")
        assert vendor.seen[0].target.startswith("/api/v4/projects/group%2Fproject")
        said(box, "list_ci_catalog_resources")
        assert vendor.seen[-1].target == "/api/graphql"
        check_header_alone(vendor, f"Bearer {TOKEN}")
        child = newest_child(box)
        assert places_holding(child, [TOKEN]) == holding
        Path(psutil.Process(child).environ()["HOME"], "planted").write_text(TOKEN)
        assert places_holding(child, [TOKEN]) == holding | {"files"}


async def call_through_company_proxy(home, name, host, values, tool, arguments):
    """For servers with a fixed host. The child is confined, no name is looked up, and the box's only way
    out is a company proxy that leads to the loopback vendor. Gives the result and what the vendor saw."""
    provider, audit = load_provider(find_provider(name)), []
    [variant] = [each for each in provider.variants if {field.name for field in each.fields} == set(values)]
    secrets = {each.name: Secret(values[each.name]) for each in variant.secret_fields}
    account = Account(f"{name}/team", "1", 1, variant, values, secrets)
    places = {"cache_dir": testbed.ROOT / "providers", "run_dir": home / "run"}
    with Vendor(answer, names=[host]) as vendor, CompanyProxy(vendor.port) as company:
        settings = Settings(
            ca_file=write_ca(home), https_proxy=Secret(f"http://127.0.0.1:{company.port}"), **places
        )
        async with (
            open_spawner(Settings(**places), [provider]) as spawner,
            open_shield(settings, spawner, audit.append, resolver()) as shield,
        ):
            assert spawner.can_confine
            async with Starter(provider, spawner, Slots(), shield, settings, Counters()).start(
                account
            ) as running:
                result = await running.call(ToolCall(tool, json.dumps(arguments).encode()))
    assert WORDS in result.decode(), (result, audit)
    assert {asked for asked, _ in company.asked} == {f"{host}:443"} and audit == []
    return vendor


@pytest.fixture
def node24(monkeypatch):
    monkeypatch.setenv("PATH", f"{testbed.node24()}:{os.environ['PATH']}")


async def test_mcp_atlassian_follows_a_redirect_on_its_own_site_without_dns(home):
    values = {"JIRA_URL": "https://acme.test", "JIRA_PERSONAL_TOKEN": TOKEN}
    arguments = {"issue_key": "OLD-1"}
    vendor = await call_through_company_proxy(
        home, "atlassian", "acme.test", values, "jira_get_issue", arguments
    )
    assert any("/issue/AB-1" in seen.target for seen in vendor.seen)


async def test_the_notion_server_sends_its_token_in_the_header_alone(home, node24):
    values = {"NOTION_TOKEN": TOKEN}
    vendor = await call_through_company_proxy(home, "notion", "api.notion.com", values, "API-post-search", {})
    check_header_alone(vendor, f"Bearer {TOKEN}")


@pytest.mark.parametrize(("token", "scheme"), [(TOKEN, "OAuth"), (f"t1.{TOKEN}", "Bearer")])
async def test_the_yandex_wiki_server_picks_its_scheme_by_the_kept_prefix(home, token, scheme):
    values = {"YA_WIKI_TOKEN": token, "YA_WIKI_ORG_ID": "org"}
    vendor = await call_through_company_proxy(
        home, "yandex-wiki", "api.wiki.yandex.net", values, "get_page", {"slug": "home"}
    )
    check_header_alone(vendor, f"{scheme} {token}")


async def test_the_tavily_server_sends_its_key_in_the_body_too_so_it_is_only_allow_listed(home, node24):
    values = {"TAVILY_API_KEY": TOKEN}
    vendor = await call_through_company_proxy(
        home, "tavily", "api.tavily.com", values, "tavily_search", {"query": "trio"}
    )
    assert TOKEN.encode() in vendor.seen[0].body
