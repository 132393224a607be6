// usage: runner.cjs RUNTIME_SCRIPT MODEL_FOLDER TENSOR_FOLDER [BACKEND CHROMIUM]
// Answers each line of JSON on standard input with one on standard output.
const fs = require("node:fs");
const path = require("node:path");
const readline = require("node:readline");

const [script, modelFolder, tensorFolder, backend, chromium] = process.argv.slice(2);
const runtime = require(`./${script}`);
const reply = (message) => process.stdout.write(`${JSON.stringify(message)}\n`);
console.log = console.info = console.error;
process.getBuiltinModule ??= require; // model.mjs reads files with it, and Node has it since 20.16

function underNode() {
  const read = (folder) => (name) => new Uint8Array(fs.readFileSync(path.join(folder, name))).buffer;
  const writeTensor = (name, data) => fs.writeFileSync(path.join(tensorFolder, name), data);
  return runtime.underNode({ readModel: read(modelFolder), readTensor: read(tensorFolder), writeTensor }, modelFolder);
}

async function inBrowser() {
  const folders = { model: modelFolder, tensors: tensorFolder, npm: process.env.NODE_PATH, js: __dirname };
  const { page, close } = await require("./browser.cjs").openPage(chromium, folders, backend === "webgpu");
  await page.evaluate(() => {
    const read = (folder) => async (name) => (await fetch(`${folder}/${encodeURIComponent(name)}`)).arrayBuffer();
    const writeTensor = (name, data) => fetch(`tensors/${name}`, { method: "PUT", body: new Blob([data]) });
    globalThis.io = { readModel: read("model"), readTensor: read("tensors"), writeTensor };
  });
  await runtime.inPage(page, backend, modelFolder);
  const description = await page.evaluate(() => session.description);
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
