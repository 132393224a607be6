// The browser's half of transcribe.py: runs an encoder and its decoder through their model.mjs, and prints the token ids.
const path = require("path");
const { findChromium, openPage } = require("../onnxtf_shapefix/js/browser.cjs");
const { loadInPage } = require("../onnxtf_shapefix/js/litert.cjs");

async function transcribe({ shape, prompt, ...limits }) {
  const open = async (part) => (await import(new URL(`pair/${part}/litertjs/model.mjs`, location.href))).load(litert);
  const [encoder, decoder] = [await open("encoder"), await open("decoder")];
  const data = new Float32Array(await (await fetch("pair/features.bin")).arrayBuffer());
  const { last_hidden_state } = await encoder.run({ input_features: { data, shape } });
  const ids = [];
  for await (const id of decoder.generate(prompt, { inputs: { encoder_hidden_states: last_hidden_state }, ...limits }))
    ids.push(id);
  return ids;
}

async function main([pair, task]) {
  const { page, close } = await openPage(findChromium(), {
    node_modules: path.join(__dirname, "../node_modules"),
    pair,
  });
  try {
    await loadInPage(page, "node_modules", "wasm");
    console.log(JSON.stringify(await page.evaluate(transcribe, JSON.parse(task))));
  } finally {
    await close();
  }
}

main(process.argv.slice(2));
