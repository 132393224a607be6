// usage: node scripts/benchmark_litert.cjs LITERTJS_FOLDER... MODEL.onnx...
// Times one cached decoder in LiteRT.js and in onnxruntime-web: one Chromium, wasm, one thread, a page for each file.
// The pages take turns. Times are the CPU time of a page's main thread, so other load on the machine hardly shows.
const fs = require("fs");
const path = require("path");
const { findChromium, openPage } = require("../onnxtf_shapefix/js/browser.cjs");
const { loadInPage } = require("../onnxtf_shapefix/js/litert.cjs");

const [PROMPT_TOKENS, ROUNDS, STEPS] = [65, 3, 8];

function watchMemories() {
  globalThis.memories = [];
  const { Memory } = WebAssembly;
  WebAssembly.Memory = class extends Memory {
    constructor(limits) {
      memories.push(super(limits));
    }
  };
  for (const name of ["instantiate", "instantiateStreaming"]) {
    const instantiate = WebAssembly[name];
    WebAssembly[name] = async (...parts) => {
      const made = await instantiate(...parts);
      memories.push(...Object.values((made.instance ?? made).exports).filter((value) => value instanceof Memory));
      return made;
    };
  }
}

// Each of the two sets `begin`, which starts a text, and `feed`, which gives the logits after some tokens.
async function openLitert(page, mount) {
  await loadInPage(page, "node_modules", "wasm");
  await page.evaluate(async (mount) => {
    const model = await (await import(new URL(`${mount}/model.mjs`, location.href))).load(litert);
    let session;
    globalThis.begin = async () => (session?.delete(), (session = await model.start()));
    globalThis.feed = (ids) => session.feed(ids);
  }, mount);
}

async function openOnnxruntime(page, mount, files) {
  await page.addScriptTag({ url: "node_modules/onnxruntime-web/dist/ort.wasm.min.js" });
  await page.evaluate(
    async ([mount, [file, ...data], ports]) => {
      Object.assign(ort.env.wasm, {
        numThreads: 1,
        wasmPaths: new URL("node_modules/onnxruntime-web/dist/", location.href).href,
      });
      const externalData = data.map((name) => ({ path: name, data: `${mount}/${name}` }));
      const session = await ort.InferenceSession.create(`${mount}/${file}`, { externalData });
      const row = (length, value) =>
        new ort.Tensor(
          "int64",
          BigInt64Array.from({ length }, (_, i) => BigInt(value(i))),
          [1, length],
        );
      let [past, cache] = [0, {}];
      globalThis.begin = () => ([past, cache] = [0, {}]);
      globalThis.feed = async (ids) => {
        const make = {
          tokens: () => row(ids.length, (i) => ids[i]),
          mask: () => row(past + ids.length, () => 1),
          positions: () => row(ids.length, (i) => past + i),
          cache: (name, [, heads, , depth]) =>
            cache[ports.decoder.caches[name]] ?? new ort.Tensor("float32", [], [1, heads, 0, depth]),
        };
        cache = await session.run(
          Object.fromEntries(
            session.inputNames.map((name) => [name, make[ports.inputs[name].purpose](name, ports.inputs[name].shape)]),
          ),
        );
        past += ids.length;
        return cache[ports.decoder.logits].data.subarray(-ports.decoder.vocabulary);
      };
    },
    [mount, files, manifest],
  );
}

async function contender(browser, url, source, mount) {
  const page = await browser.newPage();
  await page.addInitScript(watchMemories);
  await page.goto(url);
  const devtools = await page.context().newCDPSession(page);
  await devtools.send("Performance.enable");
  const clock = async () =>
    1000 * (await devtools.send("Performance.getMetrics")).metrics.find(({ name }) => name === "ThreadTime").value;
  const timed = async (work) => -(await clock()) + (await work().then(clock));
  const isOnnx = source.endsWith(".onnx");
  const files = isOnnx
    ? [source, `${source}.data`, `${source}_data`].filter(fs.existsSync)
    : [path.join(source, "model.tflite")];
  const load = await timed(() =>
    isOnnx
      ? openOnnxruntime(
          page,
          mount,
          files.map((file) => path.basename(file)),
        )
      : openLitert(page, mount),
  );
  return {
    source,
    page,
    timed,
    load,
    bytes: files.reduce((sum, file) => sum + fs.statSync(file).size, 0),
    prefill: [],
    step: [],
  };
}

async function takeTurn({ page, timed, prefill, step }) {
  const read = (ids) =>
    page.evaluate(
      async (ids) => (await feed(ids)).reduce((best, score, id, all) => (score > all[best] ? id : best), 0),
      ids,
    );
  let next;
  await page.evaluate(async () => void (await begin()));
  prefill.push(await timed(async () => (next = await read(Array.from({ length: PROMPT_TOKENS }, (_, i) => 20 + i)))));
  for (let count = 0; count < STEPS; count++) step.push(await timed(async () => (next = await read([next]))));
}

const sources = process.argv.slice(2);
const manifest = JSON.parse(fs.readFileSync(path.join(sources[0], "manifest.json")));

async function main() {
  const mounts = sources.map((source, index) => [
    `m${index}`,
    source.endsWith(".onnx") ? path.dirname(source) : source,
  ]);
  const folders = { node_modules: path.join(__dirname, "../node_modules"), ...Object.fromEntries(mounts) };
  const { page, url, close } = await openPage(findChromium(), folders);
  try {
    const all = [];
    for (const [index, source] of sources.entries())
      all.push(await contender(page.context().browser(), url, source, `m${index}`));
    for (let round = 0; round < ROUNDS; round++) for (const one of all) await takeTurn(one);
    const median = (times) => times.toSorted((a, b) => a - b)[times.length >> 1];
    console.log(
      `| file | download | wasm memory | load | prompt of ${PROMPT_TOKENS} | step | first row's step against it |`,
    );
    for (const { source, page, bytes, load, prefill, step } of all) {
      const memory = await page.evaluate(() => Math.max(...memories.map(({ buffer }) => buffer.byteLength)));
      const cells = [
        `${(bytes / 1e6).toFixed(0)} MB`,
        `${(memory / 1e6).toFixed(0)} MB`,
        `${(load / 1e3).toFixed(1)} s`,
        `${median(prefill).toFixed(0)} ms`,
      ];
      console.log(
        `| ${[source, ...cells, `${median(step).toFixed(1)} ms`, `${(median(all[0].step) / median(step)).toFixed(2)}x`].join(" | ")} |`,
      );
    }
  } finally {
    await close();
  }
}

main();
