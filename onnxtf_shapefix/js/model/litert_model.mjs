// Runs a file of fixed shapes in LiteRT.js, at any size that its manifest allows.
import { count, joinAlong, mapValues, readInputs, sliceAlong } from "./arrays.mjs";
import { countingBytes, download, isLocation, readJson } from "./files.mjs";
import { arrayOf, deleteAll, LitertFile } from "./litert_file.mjs";
import { startLiteRt } from "./litert_runtime.mjs";
import { generateOnce, NOT_A_DECODER, OneCallAtATime, Session } from "./session.mjs";
import { chooseSignature, evaluate, readSizes } from "./sizes.mjs";
import { carryOver, requireNoState } from "./state.mjs";
import { StatelessDecoder } from "./stateless_decoder.mjs";
import { decodeRow, StaticDecoder } from "./static_decoder.mjs";

const MANIFEST_VERSION = 1;

export async function loadLitertModel(litert, files, options) {
  const { manifest: given, model, accelerator = "wasm", onProgress, wasm, threads, ...compileOptions } = options ?? {};
  const manifest = await readJson(given ?? files.manifest);
  if (manifest.version !== MANIFEST_VERSION) {
    throw new Error(`the manifest has version ${manifest.version}, and this model.mjs reads ${MANIFEST_VERSION}`);
  }
  const [numThreads, bytes] = await Promise.all([
    startLiteRt(litert, { wasm, accelerator, threads }),
    readModel(model ?? files.model, manifest, onProgress),
  ]);
  if (accelerator === "webgpu" && !compileOptions.environment && !litert.getWebGpuDevice()) {
    throw new Error('this browser has no WebGPU: use the accelerator "wasm"');
  }
  const defaults = { accelerator, cpuOptions: { numThreads }, gpuOptions: { precision: "fp32" } };
  const compiled = await litert.loadAndCompile(bytes, { ...defaults, ...compileOptions });
  if (Object.keys(manifest.signatures).some((key) => !compiled.signatures[key])) {
    compiled.delete();
    throw new Error("the model lacks a signature that the manifest names: the two are from different conversions");
  }
  return new LitertModel(new LitertFile(litert, compiled, manifest));
}

async function readModel(source, manifest, onProgress) {
  const data = isLocation(source) ? await download(source, countingBytes(manifest.bytes, onProgress)) : source;
  const isView = ArrayBuffer.isView(data);
  const bytes = isView ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength) : new Uint8Array(data);
  const name = isLocation(source) ? source : "the model";
  if (new TextDecoder().decode(bytes.slice(4, 8)) !== "TFL3") throw new Error(`${name} is not a .tflite file`);
  if (isLocation(source) && bytes.length !== manifest.bytes) {
    throw new Error(`${source} does not have the ${manifest.bytes} bytes that the manifest gives`);
  }
  return bytes;
}

class LitertModel {
  #file;

  constructor(file) {
    this.#file = file;
    this.compiled = file.compiled;
    this.manifest = file.manifest;
    this.inputs = file.manifest.inputs;
    this.outputs = file.manifest.outputs;
    this.canGenerate =
      Boolean(file.manifest.decoder) || Object.values(this.inputs).some((port) => port.purpose === "tokens");
    // LiteRT.js falls back to wasm for a model that WebGPU cannot take.
    this.accelerator = file.compiled.options.accelerator;
  }

  async run(inputs, { lastTokenOnly = this.manifest.decoder?.last_token_only } = {}) {
    const { manifest } = this;
    const { decoder, batch } = manifest;
    const feed = withoutIgnoredCaches(manifest, readInputs(this.inputs, inputs));
    const tokens = decoder && (feed[decoder.embeddings] ? decoder.embeddings : (decoder.tokens ?? decoder.embeddings));
    for (const name of decoder ? [tokens] : Object.keys(this.inputs)) {
      if (!feed[name]) throw new Error(`the input ${name} is missing`);
    }
    const sizes = readSizes(manifest, feed);
    const runRow = (row, own) =>
      decoder ? decodeRow(this.#file, row, own, lastTokenOnly) : encodeRow(this.#file, row, own);
    if (!batch || sizes[batch] === 1) return runRow(feed, sizes);
    if (!sizes[batch]) throw new Error("the batch is empty");
    const rows = [];
    for (let at = 0; at < sizes[batch]; at++) {
      const row = mapValues(feed, (array, name) =>
        sliceAlong(array, this.inputs[name].shape.indexOf(batch), at, at + 1),
      );
      rows.push(await runRow(row, { ...sizes, [batch]: 1 }));
    }
    const ofEachRow = (name) => rows.map((row) => row[name]);
    return mapValues(rows[0], (_, name) => joinAlong(ofEachRow(name), this.outputs[name].shape?.indexOf(batch) ?? -1));
  }

  generate(promptIds, options) {
    return generateOnce(this, promptIds, options);
  }

  async start(inputs = {}) {
    const feed = readInputs(this.inputs, inputs);
    if (this.manifest.decoder) return new Session(await StaticDecoder.begin(this.#file, feed));
    if (this.canGenerate) return new Session(new StatelessDecoder(this, feed));
    if (Object.keys(this.manifest.states ?? {}).length) return new LitertStream(this.#file, feed);
    throw new Error(NOT_A_DECODER);
  }

  delete() {
    this.#file.delete();
  }
}

/** A merged decoder whose switch is off does not read its caches. */
function withoutIgnoredCaches({ inputs }, feed) {
  const isOff = Object.entries(feed).some(([name, { data }]) => inputs[name].purpose === "use_cache" && !data[0]);
  const isIgnored = (name) => isOff && ["cache", "encoder_cache"].includes(inputs[name].purpose);
  return Object.fromEntries(Object.entries(feed).filter(([name]) => !isIgnored(name)));
}

/** One call's outputs. With `held`, a streaming model's state is taken from there and left there. */
function encodeRow(file, row, sizes, held) {
  const { outputs: ports, states } = file.manifest;
  return file.call(chooseSignature(file.manifest, row, sizes), held ?? {}, row, async (tensors) => {
    const outputs = {};
    for (const name of Object.keys(ports)) {
      if (held && Object.values(states).includes(name)) continue;
      outputs[name] = file.cutBack(await arrayOf(tensors[name]), name, sizes);
    }
    if (held) carryOver(states, held, tensors);
    return outputs;
  });
}

/** A streaming model, whose state stays in LiteRT's memory between calls. It starts as given, or as zeros. */
class LitertStream {
  #held = {};
  #calls = new OneCallAtATime(() => deleteAll(this.#held));
  #file;
  #initial;

  constructor(file, initial) {
    this.#file = file;
    this.#initial = initial;
  }

  run(inputs) {
    return this.#calls.run(() => {
      const { manifest } = this.#file;
      const feed = { ...this.#initial, ...readInputs(manifest.inputs, inputs) };
      const states = Object.keys(manifest.states);
      requireNoState(manifest.states, inputs);
      const sizes = readSizes(manifest, feed);
      if (sizes[manifest.batch] > 1) throw new RangeError("a stream has a batch of 1. Start one for each row");
      for (const name of states.filter((name) => !this.#held[name] && !feed[name])) {
        const shape = manifest.inputs[name].shape.map((dim) => evaluate(dim, sizes));
        feed[name] = { data: new Float32Array(count(shape)), shape };
      }
      return encodeRow(this.#file, feed, sizes, this.#held);
    });
  }

  delete() {
    this.#calls.delete();
  }
}
