// The page's decoder in LiteRT.js. The folder's own model.mjs does the work.
import * as litert from "@litertjs/core";

export async function open(folder, backend, onProgress) {
  if (!["wasm", "webgpu"].includes(backend)) throw new Error(`LiteRT.js has no ${backend} backend: use wasm or webgpu`);
  // With JSPI, an operator that WebGPU lacks runs on wasm. Without it, the whole model does.
  const jspi = backend === "webgpu" && (await litert.supportsFeature("jspi"));
  await litert.loadLiteRt(new URL("../wasm/", import.meta.resolve("@litertjs/core")).href, { jspi });
  if (backend === "webgpu" && !litert.getWebGpuDevice())
    throw new Error("this browser has no WebGPU: use ?backend=wasm");
  const { load } = await import(new URL("litertjs/model.mjs", folder));
  const model = await load(litert, { accelerator: backend, onProgress });
  let [session, text] = [null, []];

  function clear() {
    session?.delete();
    [session, text] = [null, []];
  }

  // The cache is kept, so a chat's next turn reads only what is new.
  async function* generate(ids, maxTokens) {
    if (ids.length <= text.length || text.some((id, index) => id !== ids[index])) clear();
    session ??= await model.start();
    const fresh = ids.slice(text.length);
    text = [...ids];
    try {
      for await (const id of session.generate(fresh, { maxTokens })) {
        text.push(id);
        yield id;
      }
    } catch (error) {
      clear();
      throw error;
    }
  }

  return { name: `LiteRT.js on ${model.accelerator}`, generate, clear };
}
