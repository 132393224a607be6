// usage: runner.cjs MODEL_FOLDER TENSOR_FOLDER [BACKEND CHROMIUM]
// Answers each line of JSON on standard input with one on standard output.
const fs = require("fs");
const path = require("path");
const readline = require("readline");

const [modelFolder, tensorFolder, backend, chromium] = process.argv.slice(2);
const reply = (message) => process.stdout.write(JSON.stringify(message) + "\n");
console.log = console.error;

function underNode() {
  const tf = require("@tensorflow/tfjs");
  require("@tensorflow/tfjs-backend-wasm");
  require("./session.js");
  const read = (folder) => (name) => new Uint8Array(fs.readFileSync(path.join(folder, name))).buffer;
  return globalThis.openSession(tf, "wasm", {
    readModel: read(modelFolder),
    readTensor: read(tensorFolder),
    writeTensor: (name, data) => fs.writeFileSync(path.join(tensorFolder, name), data),
  });
}

async function inBrowser() {
  const folders = { model: modelFolder, tensors: tensorFolder, npm: process.env.NODE_PATH, js: __dirname };
  const { page, close } = await require("./browser.cjs").openPage(chromium, folders, backend === "webgpu");
  const plugins = ["wasm", "webgpu"].includes(backend) ? [`tfjs-backend-${backend}/dist/tf-backend-${backend}.min.js`] : [];
  for (const script of ["tfjs/dist/tf.min.js", ...plugins]) await page.addScriptTag({ url: `npm/@tensorflow/${script}` });
  await page.addScriptTag({ url: "js/session.js" });
  const description = await page.evaluate(async (backend) => {
    tf.wasm?.setWasmPaths(new URL("npm/@tensorflow/tfjs-backend-wasm/dist/", location.href).href);
    // Small tensors would otherwise run on the CPU, which hides the GPU kernels' faults.
    if (backend.startsWith("web")) tf.env().set(`${backend.toUpperCase()}_CPU_FORWARD`, false);
    const read = (folder) => async (name) => (await fetch(`${folder}/${encodeURIComponent(name)}`)).arrayBuffer();
    const writeTensor = (name, data) => fetch(`tensors/${name}`, { method: "PUT", body: new Blob([data]) });
    globalThis.session = await openSession(tf, backend, { readModel: read("model"), readTensor: read("tensors"), writeTensor });
    return session.description;
  }, backend);
  return { description, close, run: (request) => page.evaluate((request) => session.run(request), request) };
}

async function main() {
  const session = await (backend ? inBrowser() : underNode());
  reply(session.description);
  for await (const line of readline.createInterface({ input: process.stdin })) {
    reply(await session.run(JSON.parse(line)).catch((error) => ({ error: String(error?.message ?? error) })));
  }
  await session.close?.();
}

main()
  .catch((error) => reply({ error: String(error?.message ?? error) }))
  .finally(() => process.stdout.write("", () => process.exit()));
