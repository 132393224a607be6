// Starts LiteRT.js for runner.cjs, and for scripts.
const fs = require("node:fs");
const path = require("node:path");
const { pathToFileURL } = require("node:url");

async function loadUnderNode(modules) {
  const core = path.join(modules, "@litertjs/core");
  const litert = await import(pathToFileURL(path.join(core, "dist/index.js")).href);
  const { startLiteRt } = await import("./model/litert_runtime.mjs");
  await startLiteRt(litert, { wasm: path.join(core, "wasm"), accelerator: "wasm", threads: 1 });
  return litert;
}

/** Sets `litert` in the page, and lets it import what text.mjs needs. `modules` is the URL of node_modules. */
async function importInPage(page, modules) {
  const imports = {
    "@huggingface/jinja": `./${modules}/@huggingface/jinja/dist/index.js`,
    "@huggingface/tokenizers": `./${modules}/@huggingface/tokenizers/dist/tokenizers.mjs`,
    "@litertjs/core": `./${modules}/@litertjs/core/dist/index.js`,
    "@litertjs/wasm-utils": `./${modules}/@litertjs/wasm-utils/dist/index.js`,
  };
  await page.addScriptTag({ type: "importmap", content: JSON.stringify({ imports }) });
  await page.evaluate(async () => {
    globalThis.litert = await import("@litertjs/core");
  });
}

/** A copy with other weights keeps its manifest, so a single model is given as bytes, whose number is not checked. */
const isSingle = (modelFolder) => fs.existsSync(path.join(modelFolder, "model.tflite"));

async function underNode(io, modelFolder) {
  const { openSession } = await import("./model_session.mjs");
  const shipped = await import(pathToFileURL(path.join(modelFolder, "model.mjs")).href);
  const model = isSingle(modelFolder) ? io.readModel("model.tflite") : undefined;
  return openSession(await shipped.load(await loadUnderNode(process.env.NODE_PATH), { model }), io);
}

async function inPage(page, accelerator, modelFolder) {
  await importInPage(page, "npm");
  const open = async ({ accelerator, isSingle }) => {
    const imported = (url) => import(new URL(url, location.href).href);
    await (await imported("js/model/litert_runtime.mjs")).startLiteRt(litert, { accelerator, threads: 1 });
    const bytes = isSingle ? await io.readModel("model.tflite") : undefined;
    const model = await (await imported("model/model.mjs")).load(litert, { accelerator, model: bytes });
    if (model.accelerator !== accelerator) {
      throw new Error(`LiteRT.js fell back from ${accelerator} to ${model.accelerator}`);
    }
    globalThis.session = (await imported("js/model_session.mjs")).openSession(model, io);
  };
  await page.evaluate(open, { accelerator, isSingle: isSingle(modelFolder) });
}

module.exports = { underNode, inPage, loadUnderNode, importInPage };
