// Runs a graph model in TF.js, on the backend that the caller has set.
import { mapValues, readInputs, sliceAlong } from "./arrays.mjs";
import { countingBytes, download, isLocation, readJson } from "./files.mjs";
import { GrowingDecoder } from "./growing_decoder.mjs";
import { generateOnce, NOT_A_DECODER, OneCallAtATime, Session } from "./session.mjs";
import { carryOver, requireNoState } from "./state.mjs";

const DTYPES = { DT_FLOAT: "float32", DT_INT32: "int32", DT_BOOL: "bool" };

export async function loadTfjsModel(tf, files, options) {
  const { model, accelerator, onProgress } = options ?? {};
  if (!tf?.loadGraphModel)
    throw new TypeError('give TF.js as the first argument: import * as tf from "@tensorflow/tfjs"');
  if (accelerator && !(tf.findBackendFactory(accelerator) && (await tf.setBackend(accelerator)))) {
    throw new Error(`TF.js could not start its ${accelerator} backend. Import its package, or choose another`);
  }
  await tf.ready();
  const json = await readJson(model ?? files.model);
  const beside = isLocation(model) && new URL(model, globalThis.location?.href);
  const urls = beside ? json.weightsManifest[0].paths.map((path) => new URL(path, beside)) : files.shards;
  const onBytes = countingBytes(files.bytes, onProgress);
  const shards = await Promise.all(urls.map((url) => download(url, onBytes)));
  if (shards.reduce((sum, shard) => sum + shard.length, 0) !== files.bytes) {
    throw new Error(`the weights do not have their ${files.bytes} bytes: a shard is cut short, or is another model's`);
  }
  const buffers = shards.map((shard) => new Uint8Array(shard).buffer);
  const readWeights = async (groups) => [groups.flatMap((group) => group.weights), buffers];
  return new TfjsModel(
    tf,
    await tf.loadGraphModel({ load: () => tf.io.getModelArtifactsForJSON(json, readWeights) }),
    json,
  );
}

class TfjsModel {
  #needsAsync = false;

  constructor(tf, graph, { signature, userDefinedMetadata }) {
    const spec = userDefinedMetadata?.decoder;
    const portOf = ({ dtype, tensorShape }, name) => ({
      dtype: DTYPES[dtype],
      shape: tensorShape.unknownRank ? null : (tensorShape.dim ?? []).map(({ size = 0 }) => (size < 0 ? null : +size)),
      purpose: spec?.purposes[name] ?? "other",
    });
    this.tf = tf;
    this.graph = graph;
    this.spec = spec;
    this.states = userDefinedMetadata?.states ?? {};
    this.inputs = mapValues(signature.inputs, portOf);
    this.outputs = mapValues(signature.outputs, portOf);
    this.canGenerate = Boolean(spec);
    this.accelerator = tf.getBackend();
  }

  async run(inputs, { lastTokenOnly = false } = {}) {
    const given = this.upload(inputs);
    const made = this.spec ? new GrowingDecoder(this, {}).missingInputs(given) : {};
    let tensors = {};
    try {
      tensors = await this.execute({ ...made, ...given }, Object.keys(this.outputs));
      const outputs = {};
      for (const [name, tensor] of Object.entries(tensors)) {
        const array = { data: await tensor.data(), shape: [...tensor.shape] };
        const isCut = lastTokenOnly && name === this.spec?.logits;
        outputs[name] = isCut ? sliceAlong(array, 1, array.shape[1] - 1, array.shape[1]) : array;
      }
      return outputs;
    } finally {
      this.tf.dispose([given, made, tensors]);
    }
  }

  generate(promptIds, options) {
    return generateOnce(this, promptIds, options);
  }

  async start(inputs = {}) {
    if (this.spec) return new Session(new GrowingDecoder(this, this.upload(inputs)));
    if (Object.keys(this.states).length) return new TfjsStream(this, this.upload(inputs));
    throw new Error(NOT_A_DECODER);
  }

  delete() {
    this.graph.dispose();
  }

  /** These outputs as TF.js's tensors, which the caller disposes of. */
  async execute(feed, names) {
    const missing = Object.keys(this.inputs).find((name) => !feed[name]);
    if (missing) throw new Error(`the input ${missing} is missing`);
    let tensors;
    try {
      // execute is faster, but refuses a graph with branches, loops or sizes that depend on the data.
      tensors = [await this.graph[this.#needsAsync ? "executeAsync" : "execute"](feed, names)].flat();
    } catch (error) {
      if (this.#needsAsync || !/executeAsync/.test(String(error))) throw error;
      this.#needsAsync = true;
      return this.execute(feed, names);
    }
    // An output may be an input or a weight itself, which disposing of the outputs must not free.
    const borrowed = new Set([...Object.values(feed), ...Object.values(this.graph.weights).flat()]);
    const own = tensors.map((tensor, at) =>
      borrowed.has(tensor) || tensors.indexOf(tensor) < at ? tensor.clone() : tensor,
    );
    return Object.fromEntries(names.map((name, at) => [name, own[at]]));
  }

  upload(inputs) {
    const arrays = readInputs(this.inputs, inputs);
    return mapValues(arrays, ({ data, shape }, name) => {
      const { dtype } = this.inputs[name];
      return this.tf.tensor(dtype === "bool" ? Uint8Array.from(data, (value) => (value ? 1 : 0)) : data, shape, dtype);
    });
  }
}

/** A streaming model, whose state stays on the backend between calls. It starts as given, or as zeros. */
class TfjsStream {
  #model;
  #held;
  #calls;

  constructor(model, initial) {
    this.#model = model;
    this.#held = initial;
    this.#calls = new OneCallAtATime(() => model.tf.dispose(initial));
  }

  run(inputs) {
    return this.#calls.run(async () => {
      const [model, held] = [this.#model, this.#held];
      requireNoState(model.states, inputs);
      const given = model.upload(inputs);
      let tensors = {};
      try {
        for (const name of Object.keys(model.states)) {
          held[name] ??= model.tf.zeros(model.inputs[name].shape.map((size) => size ?? 1));
        }
        tensors = await model.execute({ ...held, ...given }, Object.keys(model.outputs));
        const outputs = {};
        for (const [name, tensor] of Object.entries(tensors)) {
          if (Object.values(model.states).includes(name)) continue;
          outputs[name] = { data: await tensor.data(), shape: [...tensor.shape] };
        }
        carryOver(model.states, held, tensors);
        return outputs;
      } finally {
        model.tf.dispose([given, tensors]);
      }
    });
  }

  delete() {
    this.#calls.delete();
  }
}
