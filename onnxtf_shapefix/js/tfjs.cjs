// Starts TF.js for runner.cjs, and for scripts.
const fs = require("node:fs");
const path = require("node:path");
const { pathToFileURL } = require("node:url");

const hasModule = (modelFolder) => fs.existsSync(path.join(modelFolder, "model.mjs"));

async function loadUnderNode() {
  const tf = require("@tensorflow/tfjs");
  require("@tensorflow/tfjs-backend-wasm");
  if (!(await tf.setBackend("wasm"))) throw new Error("the wasm backend did not start");
  return tf;
}

/** Sets `tf` in the page. `modules` is the URL of node_modules. */
async function loadInPage(page, modules, backend, threads) {
  const plugin = `tfjs-backend-${backend}/dist/tf-backend-${backend}.min.js`;
  for (const script of ["tfjs/dist/tf.min.js", ...(["wasm", "webgpu"].includes(backend) ? [plugin] : [])]) {
    await page.addScriptTag({ url: `${modules}/@tensorflow/${script}` });
  }
  const start = async ({ modules, backend, threads }) => {
    if (threads) tf.wasm.setThreadsCount(threads);
    tf.wasm?.setWasmPaths(new URL(`${modules}/@tensorflow/tfjs-backend-wasm/dist/`, location.href).href);
    // Small tensors would otherwise run on the CPU, which hides the GPU kernels' faults.
    if (backend.startsWith("web")) tf.env().set(`${backend.toUpperCase()}_CPU_FORWARD`, false);
    if (!(await tf.setBackend(backend))) throw new Error(`the ${backend} backend did not start`);
  };
  await page.evaluate(start, { modules, backend, threads });
}

async function underNode(io, modelFolder) {
  const tf = await loadUnderNode();
  if (!hasModule(modelFolder)) return (await import("./graph_session.mjs")).openGraph(tf, io);
  const shipped = await import(pathToFileURL(path.join(modelFolder, "model.mjs")).href);
  return (await import("./model_session.mjs")).openSession(await shipped.load(tf), io);
}

async function inPage(page, backend, modelFolder) {
  await loadInPage(page, "npm", backend);
  await page.evaluate(async (hasModule) => {
    const imported = (url) => import(new URL(url, location.href).href);
    globalThis.session = hasModule
      ? (await imported("js/model_session.mjs")).openSession(await (await imported("model/model.mjs")).load(tf), io)
      : await (await imported("js/graph_session.mjs")).openGraph(tf, io);
  }, hasModule(modelFolder));
}

module.exports = { underNode, inPage, loadUnderNode, loadInPage };
