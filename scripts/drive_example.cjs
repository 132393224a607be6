// usage: drive_example.cjs FOLDER [--backend B] [--runtime R] [--count N] [--screenshot FILE] [--serve] PROMPT...
// Uses the example page as a visitor would, one prompt after another, and prints what it showed as JSON.
// With --serve it only prints the page's address, for a browser of your own.
const path = require("node:path");
const { parseArgs } = require("node:util");
const { findChromium, openPage, serve } = require("../onnxtf_shapefix/js/browser.cjs");

const text = { type: "string" };
const {
  values: options,
  positionals: [folder, ...prompts],
} = parseArgs({
  options: { backend: text, runtime: text, count: text, screenshot: text, serve: { type: "boolean" } },
  allowPositionals: true,
});
const root = path.join(__dirname, "..");
const folders = { examples: path.join(root, "examples"), node_modules: path.join(root, "node_modules"), model: folder };
const chosen = Object.entries(options).filter(([name]) => ["backend", "runtime"].includes(name));
const address = `examples/browser/index.html?${new URLSearchParams([["model", "../../model"], ...chosen])}`;

// LiteRT.js keeps no count of its tensors. Each asks its buffer for its type when it is made, which shows them all.
async function watchTensors() {
  if (globalThis.tf) {
    globalThis.liveTensors = () => tf.memory().numTensors;
    return;
  }
  const { prototype } = (await import("@litertjs/core")).getGlobalLiteRt().liteRtWasm.LiteRtTensorBuffer;
  const [buffers, { tensorType }] = [new Set(), prototype];
  prototype.tensorType = function () {
    buffers.add(this);
    return tensorType.call(this);
  };
  globalThis.liveTensors = () => [...buffers].filter((buffer) => !buffer.isDeleted()).length;
}

async function visit(page) {
  const liveTensors = () => page.evaluate(() => globalThis.liveTensors());
  await page.waitForFunction(() => /^(Ready|Error)/.test(document.getElementById("status").textContent));
  const seen = {
    status: await page.textContent("#status"),
    loaded: await page.evaluate(() => document.getElementById("progress").value),
    turns: [],
  };
  const isReady = await page.isEnabled("#generate");
  if (isReady) {
    await page.evaluate(watchTensors);
    seen.tensorsAtFirst = await liveTensors();
    if (options.count) await page.fill("#count", options.count);
    for (const prompt of prompts) {
      await page.fill("#prompt", prompt);
      await page.click("#generate");
      await page.waitForSelector("#generate:enabled");
      const tokens = JSON.parse(await page.getAttribute("#output", "data-tokens"));
      seen.turns.push({
        tokens,
        text: await page.textContent("#output p:last-child"),
        status: await page.textContent("#status"),
        tensors: await liveTensors(),
      });
    }
  }
  if (options.screenshot) await page.screenshot({ path: options.screenshot, fullPage: true });
  if (isReady) seen.tensorsAtLast = await page.click("#clear").then(liveTensors);
  return seen;
}

async function main() {
  if (options.serve) return console.log(`Open ${(await serve(folders)).url}${address} (Ctrl-C ends this)`);
  const { page, url, close } = await openPage(findChromium(), folders, options.backend === "webgpu");
  try {
    page.setDefaultTimeout(600_000);
    await page.goto(url + address);
    console.log(JSON.stringify(await visit(page)));
  } finally {
    await close();
  }
}

main();
