// usage: node scripts/benchmark_browser.cjs MODEL.onnx TFJS_FOLDER [--profile]
// Times a decoding step of one cached decoder in TF.js and in onnxruntime-web, both on wasm with one thread.
const path = require("path");
const { findChromium, openPage } = require("../onnxtf_shapefix/js/browser.cjs");

async function inPage({ file, profile }) {
  const [prompt, steps] = [[464, 1266, 835, 284, 2193, 257, 3303, 318], 40];
  const absolute = (url) => new URL(url, location.href).href;
  const timed = async (tokens) => {
    const [ids, times] = [[], []];
    let last = performance.now();
    for await (const id of tokens) {
      ids.push(id);
      times.push(-last + (last = performance.now()));
    }
    return { ids, median: times.slice(1).sort((a, b) => a - b)[steps >> 1] };
  };

  tf.wasm.setWasmPaths(absolute("node_modules/@tensorflow/tfjs-backend-wasm/dist/"));
  tf.env().set("WASM_HAS_MULTITHREAD_SUPPORT", false);
  await tf.setBackend("wasm");
  const { Decoder } = await import(absolute("examples/browser/tfjs_decoder.js"));
  const decoder = new Decoder(await tf.loadGraphModel("tfjs/model.json"));

  Object.assign(ort.env.wasm, { numThreads: 1, wasmPaths: absolute("node_modules/onnxruntime-web/dist/") });
  const session = await ort.InferenceSession.create(`onnx/${encodeURIComponent(file)}`);
  async function* withOnnxruntime() {
    const row = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
    let cache = decoder.caches.map(({ shape }) => new ort.Tensor("float32", [], [1, shape[1], 0, shape[3]]));
    for (let step = 0, ids = prompt, past = 0; step < steps; step++) {
      const all = {
        input_ids: row(ids),
        attention_mask: row(Array(past + ids.length).fill(1)),
        position_ids: row(ids.map((_, i) => past + i)),
      };
      decoder.caches.forEach(({ name }, index) => (all[name] = cache[index]));
      const results = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, all[name]])));
      cache = decoder.outputs.slice(1).map((name) => results[name]);
      const scores = results.logits.data.subarray(-results.logits.dims[2]);
      past += ids.length;
      ids = [scores.reduce((best, score, index) => (score > scores[best] ? index : best), 0)];
      yield ids[0];
    }
  }

  const rounds = [];
  for (let round = 0; round < 3; round++)
    rounds.push([await timed(decoder.generate(prompt, steps)), await timed(withOnnxruntime())]);
  const [tfjs, onnxruntime] = [0, 1].map((side) => Math.min(...rounds.map((round) => round[side].median)));
  const kernels = {};
  for (const { name, kernelTimeMs } of profile
    ? (await tf.profile(() => timed(decoder.generate(prompt.slice(0, 1), steps)))).kernels
    : []) {
    kernels[name] = (kernels[name] ?? 0) + (await kernelTimeMs) / steps;
  }
  return { tfjs, onnxruntime, kernels, same: String(rounds[0][0].ids) === String(rounds[0][1].ids) };
}

async function main(model, tfjs, flag) {
  const root = path.join(__dirname, "..");
  const folders = {
    examples: path.join(root, "examples"),
    node_modules: path.join(root, "node_modules"),
    tfjs,
    onnx: path.dirname(model),
  };
  const { page, close } = await openPage(findChromium(), folders);
  try {
    for (const script of [
      "@tensorflow/tfjs/dist/tf.min.js",
      "@tensorflow/tfjs-backend-wasm/dist/tf-backend-wasm.min.js",
      "onnxruntime-web/dist/ort.wasm.min.js",
    ]) {
      await page.addScriptTag({ url: `node_modules/${script}` });
    }
    const result = await page.evaluate(inPage, { file: path.basename(model), profile: flag === "--profile" });
    console.log(
      `TF.js ${result.tfjs.toFixed(1)} ms, onnxruntime-web ${result.onnxruntime.toFixed(1)} ms for each token`,
    );
    console.log(
      `ratio ${(result.tfjs / result.onnxruntime).toFixed(2)}; ${result.same ? "the same" : "DIFFERENT"} tokens`,
    );
    for (const [name, ms] of Object.entries(result.kernels)
      .sort((a, b) => b[1] - a[1])
      .slice(0, 8))
      console.log(`  ${name} ${ms.toFixed(1)} ms`);
    process.exitCode = result.same ? 0 : 1;
  } finally {
    await close();
  }
}

main(...process.argv.slice(2));
