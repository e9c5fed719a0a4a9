// The /context routes. Their URLs are relative, so the proxy may sit under a path prefix.

import { storedKey } from "./key.js";
import { queryString } from "./route.js";

export class ApiError extends Error {
  constructor(status, code, message) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** An empty `user` is sent, since it stands for requests that have none. */
const query = (parameters) => queryString(parameters, (name) => name === "user");

async function call(path, parameters, options) {
  const headers = storedKey() ? { authorization: `Bearer ${storedKey()}` } : {};
  let response;
  try {
    response = await fetch(`../context${path}${query(parameters)}`, { headers, ...options });
  } catch {
    throw new ApiError(0, "unreachable", "Check that it is still running.");
  }
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw new ApiError(response.status, error?.code, error?.message ?? `The answer had the status ${response.status}.`);
}

const read = async (path, parameters, signal) => (await call(path, parameters, { signal })).json();

export const listConversations = (parameters, signal) => read("/conversations", parameters, signal);

export const readStatus = (signal) => read("/status", {}, signal);
export const readUsage = (parameters, signal) => read("/usage", parameters, signal);
export const readCostliest = (parameters, signal) => read("/usage/conversations", parameters, signal);

/** `whose` is what `whose` in route.js gives, or as much of it as an address has. */
export function conversationApi(id, { tenant, user, nobody, shared }) {
  const path = `/conversations/${encodeURIComponent(id)}`;
  const whose = { tenant, user: nobody ? "" : user, shared };
  return {
    overview: (signal) => read(path, whose, signal),
    ledger: (page, signal) => read(`${path}/requests`, { ...whose, ...page }, signal),
    explain: (number, selection, signal) => read(`${path}/requests/${number}`, { ...whose, ...selection }, signal),
    prompt: (number, page, signal) => read(`${path}/requests/${number}/prompt`, { ...whose, ...page }, signal),
    branches: (signal) => read(`${path}/branches`, whose, signal),
    messages: (branch, selection, signal) => read(`${path}/branches/${branch}/messages`, { ...whose, ...selection }, signal),
    export: async () => (await call(`${path}/export`, { ...whose, branches: "all" })).blob(),
    delete: () => call(path, whose, { method: "DELETE" }),
  };
}

export function userApi(user, tenant) {
  const path = `/users/${encodeURIComponent(user)}`;
  return {
    export: async () => (await call(`${path}/export`, { tenant })).blob(),
    async conversations() {
      const rows = [];
      for (let after = ""; after !== null; ) {
        const page = await listConversations({ user, tenant, after, limit: 1000 });
        rows.push(...page.data);
        after = page.next;
      }
      return rows;
    },
    profile: async (space, withdrawn) => (await read(`${path}/profile`, { tenant, space, withdrawn: withdrawn || "" })).data,
    state: (text, space) => call(`${path}/profile`, { tenant, space }, { method: "POST", body: JSON.stringify({ text }) }),
    withdraw: (id, space) => call(`${path}/profile/${id}`, { tenant, space }, { method: "DELETE" }),
    restore: (id, space) => call(`${path}/profile/${id}`, { tenant, space }, { method: "PUT" }),
    erase: () => call(path, { tenant }, { method: "DELETE" }),
  };
}
