// The server's routes. Addresses are relative, so that the page works under a proxy's prefix.

const RETRY_MS = 500;

export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** A header holds bytes, so a key goes as its UTF-8. */
function authorization(key) {
  return key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

async function request(path, { key, body, signal }) {
  const headers = { ...authorization(key), ...(body && { "content-type": "application/json" }) };
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  } catch {
    throw new ServerError("The server cannot be reached.");
  }
  if (response.ok) return response;
  const reason = (await response.json().catch(() => null))?.error?.message ?? response.statusText;
  throw new ServerError(`The server answered ${response.status}${reason && `: ${reason}`}`, response.status);
}

/** Returns once the model has loaded. */
export async function untilLoaded(onWait, signal) {
  for (;;) {
    try {
      return await request("health", { signal });
    } catch (error) {
      if (error.status !== 503) throw error;
    }
    onWait();
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

export async function describeServer(key) {
  const props = await (await request("props", { key })).json();
  const model = props.model_alias || props.model_path || "";
  const defaults = props.default_generation_settings?.params ?? {};
  return { model: model.split(/[\\/]/).at(-1), defaults, sees: Boolean(props.modalities?.vision) };
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}

/** Yields the chunks of a reply. It throws if the reply breaks off, which includes being aborted. */
export async function* chatChunks(fields, key, signal) {
  const body = { ...fields, stream: true, timings_per_token: true };
  for await (const line of linesOf(await request("v1/chat/completions", { key, body, signal }))) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(`The server failed: ${chunk.error.message}`);
    yield chunk;
  }
  throw new ServerError("The connection ended before the reply did.");
}
