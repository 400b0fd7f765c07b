// npm's oidc-provider on loopback, with its own pages for signing in. tests/testbed/sign_in.py starts it.
import { generateKeyPairSync } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";

const { library, issuer, clients, accounts, claimsInIdToken } = JSON.parse(readFileSync(process.argv[2]));
const { default: Provider } = await import(library);
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });

const provider = new Provider(issuer, {
  clients,
  clientAuthMethods: clients.map((client) => client.token_endpoint_auth_method),
  jwks: { keys: [key] },
  cookies: { keys: ["only-for-tests"] },
  pkce: { required: () => true },
  claims: { profile: ["preferred_username"], email: ["email", "email_verified"], groups: ["groups"] },
  conformIdTokenClaims: !claimsInIdToken,
  findAccount: (_, id) => ({ accountId: id, claims: () => ({ sub: `subject-${id}`, ...accounts[id] }) }),
});

// Its pages would load a font from the internet.
provider.use(async (context, next) => {
  await next();
  if (typeof context.body === "string") context.body = context.body.replace(/@import url\(.*?\);/g, "");
});

// With /clock?behind=SECONDS, a test has it issue tokens that have already expired.
const now = Date.now;
const answer = provider.callback();
const { hostname, port } = new URL(issuer);
createServer((request, response) => {
  const { pathname, searchParams } = new URL(request.url, issuer);
  if (pathname !== "/clock") return answer(request, response);
  Date.now = () => now() - 1000 * searchParams.get("behind");
  response.end();
}).listen(port, hostname, () => console.log("The provider is ready"));
