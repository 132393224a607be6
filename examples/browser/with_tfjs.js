// The page's decoder in TF.js.
import { Decoder } from "./tfjs_decoder.js";

const PACKAGES = new URL("../../node_modules/@tensorflow/", import.meta.url);
const SCRIPTS = [
  "tfjs/dist/tf.min.js",
  "tfjs-backend-wasm/dist/tf-backend-wasm.min.js",
  "tfjs-backend-webgpu/dist/tf-backend-webgpu.min.js",
];

function addScript(src) {
  return new Promise((onload, reject) => {
    const onerror = () => reject(new Error(`${src} did not load: run npm install`));
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
}

export async function open(folder, backend, onProgress) {
  for (const script of SCRIPTS) await addScript(new URL(script, PACKAGES));
  tf.wasm.setWasmPaths(new URL("tfjs-backend-wasm/dist/", PACKAGES).href);
  if (!(await tf.setBackend(backend))) throw new Error(`this browser has no ${backend} backend`);
  const decoder = new Decoder(await tf.loadGraphModel(new URL("tfjs/model.json", folder).href, { onProgress }));

  async function* generate(ids, maxTokens) {
    try {
      yield* decoder.generate(ids, maxTokens);
    } catch (error) {
      // TF.js has no Assert, so a model's bound shows as a Reshape that fails.
      throw /size.*must match|match the old/i.test(error.message)
        ? new Error("the text is longer than this model allows")
        : error;
    }
  }

  return { name: `TF.js on ${backend}`, generate, clear() {} };
}
