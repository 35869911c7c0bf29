// Lists the tools and makes some calls with the official TypeScript client. Reads a job on stdin, prints a report.
const { readFileSync } = require("node:fs");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");

async function main(job) {
  const requestInit = { headers: { Authorization: `Bearer ${job.token}` } };
  const transport = new StreamableHTTPClientTransport(new URL(job.url), { requestInit });
  const client = new Client({ name: "stdio-box-test", version: "1.0.0" });
  await client.connect(transport);

  const tools = (await client.listTools()).tools.map((tool) => tool.name);
  const report = { version: transport.protocolVersion, tools, results: [], progress: [] };
  const onprogress = (update) => report.progress.push(update.progress);
  for (const [name, args] of job.calls) {
    report.results.push(await client.callTool({ name, arguments: args }, undefined, { onprogress }));
  }
  await client.close();
  console.log(JSON.stringify(report));
}

main(JSON.parse(readFileSync(0, "utf8")));
