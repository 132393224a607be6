// usage: node scripts/benchmark_browser.cjs embed|decode [--threads N] [--rounds N] CONTENDER...
// Times models side by side in one Chromium, on wasm, with a page for each. The pages take turns.
// A contender is a folder litertjs/ or tfjs/, which runs through its own modules, or an ONNX file in a model's
// folder, which runs in transformers.js. That is installed into build/tools on first use, or named by TRANSFORMERS_JS.
const { execFileSync } = require("node:child_process");
const fs = require("node:fs");
const path = require("node:path");
const { parseArgs } = require("node:util");
const { findChromium, openPage } = require("../onnxtf_shapefix/js/browser.cjs");
const { importInPage } = require("../onnxtf_shapefix/js/litert.cjs");
const { loadInPage: loadTfjs } = require("../onnxtf_shapefix/js/tfjs.cjs");

const ROOT = path.join(__dirname, "..");
const TRANSFORMERS = "@huggingface/transformers@4.3.2";
const [SENTENCES, BATCH, PROMPT_TOKENS, STEPS] = [200, 20, 65, 16];
const { values: options, positionals } = parseArgs({
  options: { threads: { type: "string", default: "1" }, rounds: { type: "string", default: "3" } },
  allowPositionals: true,
});
const [task, ...sources] = positionals;
const threads = Number(options.threads);
// One thread is timed by its processor time, in which other load on the machine hardly shows. More need an idle one.
const CLOCK = threads === 1 ? "ThreadTime" : "Timestamp";

/** Runs of 5 to 20 words of the licence. */
function sentences() {
  const words = fs.readFileSync(path.join(ROOT, "LICENSE"), "utf8").match(/[A-Za-z]+[,.]?/g);
  return Array.from({ length: SENTENCES }, (_, at) => words.slice(7 * at, 7 * at + 5 + ((at * 7) % 16)).join(" "));
}

function transformersModules() {
  const home = process.env.TRANSFORMERS_JS ?? path.join(ROOT, "build/tools/transformers.js");
  if (!fs.existsSync(path.join(home, "node_modules"))) {
    execFileSync("npm", ["install", "--prefix", home, "--ignore-scripts", "--silent", TRANSFORMERS]);
  }
  return path.join(home, "node_modules");
}

function watchMemories() {
  const memories = [];
  const { Memory } = WebAssembly;
  WebAssembly.Memory = class extends Memory {
    constructor(limits) {
      super(limits);
      memories.push(this);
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
  globalThis.wasmBytes = () => Math.max(...memories.map(({ buffer }) => buffer.byteLength));
}

// Each of the next two runs in a page, and sets `embed(texts)` or `generate(ids, count, onToken)` there.
async function openOurs({ mount, task, threads }) {
  const imported = (name) => import(new URL(`${mount}/${name}`, location.href).href);
  const runtime = globalThis.tf ?? litert;
  if (task === "embed") {
    const text = await (await imported("text.mjs")).loadText(runtime, { threads });
    globalThis.embed = (texts) => text.embed(texts);
    return;
  }
  const model = await (await imported("model.mjs")).load(runtime, { threads });
  globalThis.generate = async (ids, maxTokens, onToken) => {
    for await (const id of model.generate(ids, { maxTokens })) onToken(id);
  };
}

async function openTheirs({ mount, task, threads, file, config }) {
  const here = (url) => new URL(url, location.href).href;
  const { env, pipeline, AutoModelForCausalLM, Tensor } = await import(
    here("theirs/@huggingface/transformers/dist/transformers.js")
  );
  Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false, useWasmCache: false });
  env.localModelPath = location.pathname;
  const build = here("theirs/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify");
  Object.assign(env.backends.onnx.wasm, {
    numThreads: threads,
    wasmPaths: { mjs: `${build}.mjs`, wasm: `${build}.wasm` },
  });
  const externalData = file.data.map((name) => ({ path: name, data: `${file.folder}/${name}`.replace(/^\//, "") }));
  const how = { device: "wasm", dtype: "fp32", subfolder: file.folder, model_file_name: file.stem, config };
  if (task === "embed") {
    const extract = await pipeline("feature-extraction", mount, how);
    globalThis.embed = async (texts) => (await extract(texts, { pooling: "mean", normalize: true })).tolist();
    return;
  }
  // onnxruntime-genai's builder leaves the head size symbolic, which transformers.js would take for 0.
  const freeDimensionOverrides = config ? { kv_cache_dim: config.head_size } : {};
  const model = await AutoModelForCausalLM.from_pretrained(mount, {
    ...how,
    session_options: { externalData, freeDimensionOverrides },
  });
  globalThis.generate = (ids, count, onToken) => {
    const row = (values) => new Tensor("int64", BigInt64Array.from(values, BigInt), [1, ids.length]);
    let calls = 0;
    const streamer = { put: ([[id]]) => calls++ && onToken(Number(id)), end() {} }; // the first call has the prompt
    const limits = { max_new_tokens: count, eos_token_id: null, do_sample: false };
    return model.generate({ input_ids: row(ids), attention_mask: row(ids.map(() => 1)), streamer, ...limits });
  };
}

/** Where a contender's files are. onnxruntime-genai's builder writes no config.json, so one is made of its own. */
function locate(source) {
  if (!source.endsWith(".onnx"))
    return { folder: source, files: fs.readdirSync(source).map((f) => path.join(source, f)) };
  const isInner = path.basename(path.dirname(source)) === "onnx";
  const folder = path.resolve(source, isInner ? "../.." : "..");
  const data = [`${source}.data`, `${source}_data`].filter(fs.existsSync);
  const file = {
    folder: isInner ? "onnx" : "",
    stem: path.parse(source).name,
    data: data.map((f) => path.basename(f)),
  };
  const genai = path.join(folder, "genai_config.json");
  const model = fs.existsSync(genai) && JSON.parse(fs.readFileSync(genai)).model;
  const config = model ? { ...model.decoder, model_type: model.type, vocab_size: model.vocab_size } : undefined;
  return { folder, files: [source, ...data], file, config };
}

async function open(browser, url, source, mount) {
  const { files, file, config } = locate(source);
  const page = await browser.newPage();
  await page.addInitScript(watchMemories);
  await page.goto(url);
  await importInPage(page, "node_modules");
  if (fs.existsSync(path.join(source, "model.json"))) await loadTfjs(page, "node_modules", "wasm", threads);
  const timed = await stopwatch(page);
  const { laps } = await timed(file ? openTheirs : openOurs, { mount, task, threads, file, config });
  const bytes = files.reduce((sum, name) => sum + fs.statSync(name).size, 0);
  return { source, page, timed, bytes, load: laps[0], rounds: [] };
}

/** Gives a function that runs another in the page, and times the laps between its calls of console.timeStamp. */
async function stopwatch(page) {
  const devtools = await page.context().newCDPSession(page);
  await devtools.send("Performance.enable");
  const clock = ({ metrics }) => 1000 * metrics.find(({ name }) => name === CLOCK).value;
  let moments = [];
  devtools.on("Performance.metrics", (event) => moments.push(clock(event)));
  return async (work, argument) => {
    moments = [clock(await devtools.send("Performance.getMetrics"))];
    const answer = await page.evaluate(work, argument);
    const end = clock(await devtools.send("Performance.getMetrics"));
    return { answer, laps: [...moments.slice(1), end].map((moment, at) => moment - moments[at]) };
  };
}

/** `inPage` gives what the model answered, and `times` makes the two figures of its laps. */
const TASKS = {
  embed: {
    columns: [`${SENTENCES} sentences`, `in batches of ${BATCH}`, "least cosine to the first row"],
    argument: () => ({ texts: sentences(), batch: BATCH }),
    async inPage({ texts, batch }) {
      const vectors = [];
      for (const size of [1, batch]) {
        for (let at = 0; at < texts.length; at += size)
          vectors.push(...(await globalThis.embed(texts.slice(at, at + size))));
        console.timeStamp();
      }
      return vectors.slice(0, texts.length).map((vector) => [...vector]);
    },
    times: (laps) => laps.slice(0, 2),
    compare: (own, first) =>
      Math.min(...own.map((vector, at) => vector.reduce((sum, value, i) => sum + value * first[at][i], 0))).toFixed(4),
  },
  decode: {
    columns: [`a prompt of ${PROMPT_TOKENS}`, "a step", "tokens equal to the first row's"],
    argument: () => ({ ids: Array.from({ length: PROMPT_TOKENS }, (_, at) => 500 + at), count: STEPS + 1 }),
    async inPage({ ids, count }) {
      const made = [];
      await globalThis.generate(ids, count, (id) => {
        console.timeStamp();
        made.push(id);
      });
      return made;
    },
    times: ([prompt, ...steps]) => [prompt, steps.slice(0, STEPS).sort((a, b) => a - b)[STEPS >> 1]],
    compare: (own, first) => `${own.filter((id, at) => id === first[at]).length} of ${own.length}`,
  },
};

async function report(all, { columns, times: timesOf, compare }) {
  const best = ({ rounds }) => [0, 1].map((at) => Math.min(...rounds.map(({ laps }) => timesOf(laps)[at])));
  console.log(`| ${[`${threads} thread(s)`, "download", "wasm memory", "load", ...columns].join(" | ")} |`);
  for (const one of all) {
    const sizes = [one.bytes, await one.page.evaluate(() => globalThis.wasmBytes())].map(
      (n) => `${Math.round(n / 1e6)} MB`,
    );
    const times = best(one).map(
      (time, at) => `${time.toFixed(1)} ms (first row: ${(best(all[0])[at] / time).toFixed(2)}x)`,
    );
    const agreement = compare(one.rounds[0].answer, all[0].rounds[0].answer);
    console.log(`| ${[one.source, ...sizes, `${(one.load / 1e3).toFixed(1)} s`, ...times, agreement].join(" | ")} |`);
  }
}

async function main() {
  if (!TASKS[task] || !sources.length) throw new Error("give embed or decode, and then the contenders");
  const folders = Object.fromEntries(sources.map((source, at) => [`m${at}`, locate(source).folder]));
  folders.node_modules = path.join(ROOT, "node_modules");
  if (sources.some((source) => source.endsWith(".onnx"))) folders.theirs = transformersModules();
  const { page, url, close } = await openPage(findChromium(), folders);
  try {
    const all = [];
    for (const [at, source] of sources.entries()) all.push(await open(page.context().browser(), url, source, `m${at}`));
    // The best round counts, so the first one only warms up.
    for (let round = 0; round < Number(options.rounds); round++) {
      for (const one of all) one.rounds.push(await one.timed(TASKS[task].inPage, TASKS[task].argument()));
    }
    await report(all, TASKS[task]);
  } finally {
    await close();
  }
}

main();
