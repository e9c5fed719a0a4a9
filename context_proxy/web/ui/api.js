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

async function call(path, parameters, options) {
  const headers = storedKey() ? { authorization: `Bearer ${storedKey()}` } : {};
  let response;
  try {
    response = await fetch(`../context${path}${queryString(parameters)}`, { headers, ...options });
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

export function conversationApi(id, tenant) {
  const path = `/conversations/${encodeURIComponent(id)}`;
  return {
    overview: (signal) => read(path, { tenant }, signal),
    ledger: (page, signal) => read(`${path}/requests`, { tenant, ...page }, signal),
    explain: (number, selection, signal) => read(`${path}/requests/${number}`, { tenant, ...selection }, signal),
    prompt: (number, page, signal) => read(`${path}/requests/${number}/prompt`, { tenant, ...page }, signal),
    branches: (signal) => read(`${path}/branches`, { tenant }, signal),
    messages: (branch, selection, signal) => read(`${path}/branches/${branch}/messages`, { tenant, ...selection }, signal),
    export: async () => (await call(`${path}/export`, { tenant })).blob(),
    delete: () => call(path, { tenant }, { method: "DELETE" }),
  };
}

export function userApi(user, tenant) {
  const path = `/users/${encodeURIComponent(user)}`;
  return {
    export: async () => (await call(`${path}/export`, { tenant })).blob(),
    erase: () => call(path, { tenant }, { method: "DELETE" }),
  };
}
