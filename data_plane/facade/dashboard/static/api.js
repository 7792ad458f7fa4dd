// Calls to /api/v1. Paths are relative, so the page works under a proxy's path prefix.

import { byId } from "./page.js";

// Without a timeout, a dead connection would leave the page showing "live".
const TIMEOUT_MS = 10000;

export class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.unauthenticated = code === 16;
  }
}

// A secret is stored only in its input field, so a reload forgets it.
async function open(path, field, { body, method, signal = AbortSignal.timeout(TIMEOUT_MS) } = {}) {
  const secret = byId(field).value.trim();
  if (/[^ -~]/.test(secret)) {
    throw new ApiError({ code: 16, message: "a secret has only ASCII characters" });
  }
  const response = await fetch(`api/v1/${path}`, {
    method: method ?? (body ? "POST" : "GET"),
    headers: { "content-type": "application/json", ...(secret && { "x-api-key": secret }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({ message: `HTTP ${response.status}` }));
  throw new ApiError(reply.error ?? reply);
}

export const admin = async (path, body, method) =>
  (await open(path, "admin-secret", { body, method })).json();

export const client = async (path) => (await open(path, "client-key")).json();

export async function stream(path, body, signal) {
  const response = await open(path, "client-key", { body, signal });
  return { requestId: response.headers.get("x-request-id"), results: resultsOf(response) };
}

async function* resultsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      const { result, error } = JSON.parse(line);
      if (error) throw new ApiError(error);
      yield result;
    }
  }
}

export function explain(error) {
  return error instanceof ApiError ? error.message : "Tokenplane does not answer";
}
