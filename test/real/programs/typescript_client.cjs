// Lists the tools and makes some calls with the official TypeScript client. Reads a job on stdin, prints a report.
const { spawn } = require("node:child_process");
const { once } = require("node:events");
const { createServer } = require("node:http");
const { readFileSync } = require("node:fs");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");

// The first attempt meets the 401 and opens the browser, which comes back with the code.
async function signIn(job) {
  const back = createServer().listen(0, "127.0.0.1");
  await once(back, "listening");
  const [redirectUrl, arrival, kept] = [`http://127.0.0.1:${back.address().port}/back`, once(back, "request"), {}];
  const authProvider = {
    redirectUrl,
    clientMetadata: { redirect_uris: [redirectUrl], token_endpoint_auth_method: "none" },
    clientInformation: () => kept.client,
    saveClientInformation: (client) => (kept.client = client),
    tokens: () => kept.tokens,
    saveTokens: (tokens) => (kept.tokens = tokens),
    codeVerifier: () => kept.verifier,
    saveCodeVerifier: (verifier) => (kept.verifier = verifier),
    redirectToAuthorization: (url) =>
      spawn(job.browser[0], [...job.browser.slice(1), url.href], { stdio: ["ignore", "ignore", "inherit"] }),
  };
  const transport = new StreamableHTTPClientTransport(new URL(job.url), { authProvider });
  await new Client({ name: "stdio-box-test", version: "1.0.0" }).connect(transport).catch((error) => {
    if (!kept.verifier) throw error;
  });
  const [request, response] = await arrival;
  response.end();
  back.close();
  await transport.finishAuth(new URL(request.url, redirectUrl).searchParams.get("code"));
  return { authProvider };
}

async function main(job) {
  const options = job.token ? { requestInit: { headers: { Authorization: `Bearer ${job.token}` } } } : await signIn(job);
  const transport = new StreamableHTTPClientTransport(new URL(job.url), options);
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
