// Reads a model's files, over HTTP or, under Node, from the disk.

export const isLocation = (source) => typeof source === "string" || source instanceof URL;

/** Node's module of this name, or nothing in a browser. A bundler has no import to resolve. */
export const nodeModule = (name) => globalThis.process?.getBuiltinModule?.(name);

/** The bytes at a URL. `onBytes` is told the size of each part that arrives. */
export async function download(url, onBytes) {
  const files = String(url).startsWith("file:") && nodeModule("node:fs");
  if (files) {
    const bytes = await files.promises.readFile(new URL(url));
    onBytes?.(bytes.length);
    return bytes;
  }
  const reply = await fetch(url).catch((cause) => {
    throw new Error(`${url} could not be fetched: ${cause.message}`, { cause });
  });
  if (!reply.ok) throw new Error(`${url} could not be fetched: HTTP ${reply.status}`);
  if (!onBytes) return new Uint8Array(await reply.arrayBuffer());
  const counter = new TransformStream({
    transform(part, stream) {
      onBytes(part.length);
      stream.enqueue(part);
    },
  });
  return new Uint8Array(await new Response(reply.body?.pipeThrough(counter)).arrayBuffer());
}

/** The JSON at a URL. Anything else is taken to be parsed already. */
export async function readJson(source) {
  if (!isLocation(source)) return source;
  const text = new TextDecoder().decode(await download(source));
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${source} is not JSON. Check that the site serves this file, and not a page in its place`);
  }
}

/** A function for `download` that reports the fraction of `total` bytes that has arrived. */
export function countingBytes(total, onProgress) {
  let arrived = 0;
  if (!onProgress) return undefined;
  return (bytes) => {
    arrived += bytes;
    onProgress(Math.min(1, arrived / total));
  };
}
