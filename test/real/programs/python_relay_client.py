"""Lists, prompts, resources and forms with the official Python client. A job on stdin, a report on stdout."""

import json
import sys

import anyio
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client.oauth import BearerAuth


def plain(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def main(job):
    report = {"questions": []}

    async def fill_in(context, params):
        report["questions"].append(params.message)
        return types.ElicitResult(action="accept", content=job["answer"])

    how = {"mode": job["mode"], "elicitation_callback": fill_in}
    if "argv" in job:
        server = StdioServerParameters(command=job["argv"][0], args=job["argv"][1:])
    else:
        server, how["auth"] = job["url"], BearerAuth(job["token"])
    async with Client(server, **how) as client:
        report |= {"version": client.protocol_version, "instructions": client.instructions}
        report["prompts"] = plain(await client.list_prompts())["prompts"]
        report["resources"] = plain(await client.list_resources())["resources"]
        report["templates"] = plain(await client.list_resource_templates())["resourceTemplates"]
        report["got"] = [plain(await client.get_prompt(*each))["messages"] for each in job["prompts"]]
        report["read"] = [plain(await client.read_resource(uri))["contents"] for uri in job["uris"]]
        report["results"] = [plain(await client.call_tool(*each)) for each in job["calls"]]
    print(json.dumps(report))


anyio.run(main, json.load(sys.stdin))
