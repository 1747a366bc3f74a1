// oidc-provider, with a user who agrees to everything. `node authorization_server.mjs KIT`
// prints its URL. The paths beneath /test/ let a test look inside.
import { createServer } from "node:http";
import { createRequire } from "node:module";

const { default: Provider } = await import(
  createRequire(`${process.argv[2]}/`).resolve("oidc-provider")
);
const server = createServer();
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;
console.log(issuer);
console.log = console.info = console.warn = () => {};

const state = { lifetime: 3600, registered: [], refreshes: 0, issued: [] };
const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "own",
      client_secret: "the client's secret",
      redirect_uris: ["http://127.0.0.1/callback"],
      application_type: "native",
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  scopes: ["offline_access", "read", "write", "admin"],
  features: {
    devInteractions: { enabled: false },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ scope: "read write admin", audience }),
    },
  },
  clockTolerance: 0,
  rotateRefreshToken: true,
  ttl: { AccessToken: () => state.lifetime },
});
provider.on("registration_create.success", (_, client) => state.registered.push(client.clientId));
provider.on("grant.success", ({ oidc, body }) => {
  state.refreshes += oidc.params.grant_type === "refresh_token";
  state.issued.push(body.access_token, body.refresh_token);
});

const tests = {
  state: () => state,
  lifetime: (seconds) => (state.lifetime = Number(seconds)),
  token: async (token) => (await provider.AccessToken.find(token)) ?? null,
  expire: async (token) => (await provider.AccessToken.find(token)).destroy(),
  forget: () => provider.Client.adapter.destroy(state.registered.at(-1)),
  revoke: async () => (await provider.RefreshToken.find(state.issued.at(-1))).destroy(),
};

const serve = provider.callback();
server.on("request", async (request, response) => {
  const [, first, name, argument] = request.url.split("/");
  if (first === "test") return response.end(JSON.stringify((await tests[name](argument)) ?? null));
  if (first !== "interaction") return serve(request, response);
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId: "user", clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  grant.addResourceScope(params.resource, params.scope);
  const result = { login: { accountId: "user" }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
});
