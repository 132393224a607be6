// Imports LiteRT.js or TF.js from the checkout's node_modules. An app with a bundler just imports the package.
const TFJS = new URL("../../node_modules/@tensorflow/", import.meta.url);
const TFJS_SCRIPTS = [
  "tfjs/dist/tf.min.js",
  "tfjs-backend-wasm/dist/tf-backend-wasm.min.js",
  "tfjs-backend-webgpu/dist/tf-backend-webgpu.min.js",
];

function addScript(src) {
  return new Promise((onload, reject) => {
    const onerror = () => reject(new Error(`${src} did not load: run npm ci`));
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
}

async function importTfjs() {
  for (const script of TFJS_SCRIPTS) await addScript(new URL(script, TFJS));
  globalThis.tf.wasm.setWasmPaths(new URL("tfjs-backend-wasm/dist/", TFJS).href);
  return globalThis.tf;
}

/** By the name of its folder. */
export const RUNTIMES = {
  litertjs: { name: "LiteRT.js", open: () => import("@litertjs/core") },
  tfjs: { name: "TF.js", open: importTfjs },
};
