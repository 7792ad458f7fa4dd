// Calls to /api/v1. Paths are relative, so the page works behind a proxy's prefix.

export class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.unauthenticated = code === 16;
  }
}

async function open(path, { secret, body, signal }) {
  if (/[^ -~]/.test(secret)) {
    throw new ApiError({ code: 16, message: "a secret has only ASCII characters" });
  }
  const response = await fetch(`api/v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(secret && { "x-api-key": secret }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({ message: `HTTP ${response.status}` }));
  throw new ApiError(reply.error ?? reply);
}

export async function call(path, options) {
  return (await open(path, options)).json();
}

export async function* stream(path, options) {
  const reader = (await open(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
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
