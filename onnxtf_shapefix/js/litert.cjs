// Starts LiteRT.js for runner.cjs, and for scripts.
const fs = require("fs");
const path = require("path");
const { pathToFileURL } = require("url");

// LiteRT.js expects a page or a worker, so Node is made to look like a worker.
async function loadUnderNode(modules) {
  const core = path.join(modules, "@litertjs/core");
  globalThis.self = globalThis;
  globalThis.navigator ??= {};
  globalThis.importScripts = (script) => {
    const source = `${fs.readFileSync(script, "utf8")}\nreturn ModuleFactory;`;
    self.ModuleFactory = new Function("require", "__dirname", "__filename", source)(require, path.dirname(script), script);
  };
  const litert = await import(pathToFileURL(path.join(core, "dist/index.js")));
  await litert.loadLiteRt(path.join(core, "wasm/"));
  return litert;
}

// Sets `litert` in the page. `modules` is the URL of node_modules. JSPI lets WebGPU leave some operators to wasm.
async function loadInPage(page, modules, accelerator) {
  const imports = { "@litertjs/wasm-utils": `./${modules}/@litertjs/wasm-utils/dist/index.js` };
  await page.addScriptTag({ type: "importmap", content: JSON.stringify({ imports }) });
  await page.evaluate(async ([core, accelerator]) => {
    globalThis.litert = await import(new URL(`${core}/dist/index.js`, location.href));
    await litert.loadLiteRt(`${core}/wasm/`, { jspi: accelerator === "webgpu" && (await litert.supportsFeature("jspi")) });
  }, [`${modules}/@litertjs/core`, accelerator]);
}

async function underNode(io, modelFolder) {
  const { openSession } = await import("./litert_session.mjs");
  const shipped = await import(pathToFileURL(path.join(modelFolder, "model.mjs")));
  const files = { manifest: JSON.parse(Buffer.from(io.readModel("manifest.json"))), model: io.readModel("model.tflite") };
  return openSession(await shipped.load(await loadUnderNode(process.env.NODE_PATH), files), io);
}

async function inPage(page, accelerator) {
  await loadInPage(page, "npm", accelerator);
  await page.evaluate(async (accelerator) => {
    const [{ openSession }, { load }] = await Promise.all(["js/litert_session.mjs", "model/model.mjs"].map((url) => import(new URL(url, location.href))));
    const model = await load(litert, { accelerator });
    if (model.accelerator !== accelerator) throw new Error(`LiteRT.js fell back from ${accelerator} to ${model.accelerator}`);
    globalThis.session = openSession(model, io);
  }, accelerator);
}

module.exports = { underNode, inPage, loadUnderNode, loadInPage };
