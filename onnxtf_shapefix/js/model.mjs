// Runs the model.tflite beside this file in LiteRT.js, at any size that its manifest.json serves.
// Written by onnxtf-shapefix. It imports nothing, and works in a page, in a worker and under Node.
//
//   const model = await load(litert);  // litert: @litertjs/core, after loadLiteRt
//   const outputs = await model.run({ input_ids: { data, shape }, ... });
//   for await (const id of model.generate(promptIds, { maxTokens: 20 })) ...

const MANIFEST_VERSION = 1;
// Fewer tokens than this are read sooner by single steps.
const LEAST_WORTH_A_CHUNK = 4;
const OPERATORS = {
  "+": (a, b) => a + b,
  "*": (a, b) => a * b,
  div: (a, b) => Math.floor(a / b),
  min: (a, b) => Math.min(a, b),
  broadcast: (a, b) => Math.max(a, b),
};

/**
 * `manifest` is parsed JSON, and `model` is bytes or a URL; left out, they are fetched from beside this module.
 * `accelerator` is "wasm" or "webgpu". `onProgress` is given the share of the model that has arrived.
 */
export async function load(litert, { manifest, model, accelerator = "wasm", onProgress, ...compileOptions } = {}) {
  manifest ??= JSON.parse(new TextDecoder().decode(await download(new URL("manifest.json", import.meta.url))));
  if (manifest.version !== MANIFEST_VERSION) {
    throw new Error(`the manifest has version ${manifest.version}, and this model.mjs reads ${MANIFEST_VERSION}`);
  }
  model ??= new URL("model.tflite", import.meta.url);
  const bytes = ArrayBuffer.isView(model) ? new Uint8Array(model.buffer, model.byteOffset, model.byteLength)
    : typeof model === "string" || model instanceof URL ? await download(model, manifest.bytes, onProgress)
    : new Uint8Array(model);
  if (new TextDecoder().decode(bytes.subarray(4, 8)) !== "TFL3") throw new Error("the model is not a .tflite file");
  const compiled = await litert.loadAndCompile(bytes, { accelerator, gpuOptions: { precision: "fp32" }, ...compileOptions });
  if (Object.keys(manifest.signatures).some((key) => !compiled.signatures[key])) {
    compiled.delete();
    throw new Error("the model lacks a signature that the manifest names: the two are from different conversions");
  }
  return new Model(litert, compiled, manifest);
}

async function download(url, expectedBytes, onProgress) {
  // Node's fetch takes no file: URL.
  const files = String(url).startsWith("file:") && globalThis.process?.getBuiltinModule?.("node:fs");
  if (files) return files.promises.readFile(new URL(url));
  const reply = await fetch(url);
  if (!reply.ok) throw new Error(`${url} could not be fetched: HTTP ${reply.status}`);
  if (!onProgress) return new Uint8Array(await reply.arrayBuffer());
  const [bytes, reader] = [new Uint8Array(expectedBytes), reply.body.getReader()];
  let arrived = 0;
  for (let part; !(part = await reader.read()).done && (arrived += part.value.length) <= expectedBytes; ) {
    bytes.set(part.value, arrived - part.value.length);
    onProgress(arrived / expectedBytes);
  }
  if (arrived !== expectedBytes) throw new Error(`${url} does not have the ${expectedBytes} bytes that the manifest gives`);
  return bytes;
}

class Model {
  constructor(litert, compiled, manifest) {
    Object.assign(this, { litert, compiled, manifest });
    /** Where it runs. LiteRT.js falls back to wasm for a model that WebGPU cannot take. */
    this.accelerator = compiled.options.accelerator;
  }

  /**
   * The ONNX model's outputs for its inputs, each `{ data, shape }`. A decoder needs only its tokens and what comes
   * from its encoder. It takes a step for each token's logits, unless `lastTokenOnly` is set.
   */
  async run(inputs, { lastTokenOnly = this.manifest.decoder?.last_token_only } = {}) {
    const { manifest } = this;
    let feed = readInputs(manifest, inputs);
    if (manifest.decoder) feed = withoutIgnoredCaches(manifest, feed);
    const needed = manifest.decoder ? [manifest.decoder.tokens] : Object.keys(manifest.inputs);
    for (const name of needed) if (!feed[name]) throw new Error(`the input ${name} is missing`);
    const sizes = readSizes(manifest, feed);
    const runRow = (row, own) => (manifest.decoder ? this.#decodeRow(row, own, lastTokenOnly) : this.#encodeRow(row, own));
    const { batch } = manifest;
    if (!batch || sizes[batch] === 1) return runRow(feed, sizes);
    if (!sizes[batch]) throw new Error("the batch is empty");
    const rows = [];
    for (let index = 0; index < sizes[batch]; index++) {
      const row = mapValues(feed, (array, name) => takeRow(array, manifest.inputs[name].shape.indexOf(batch), index));
      rows.push(await runRow(row, { ...sizes, [batch]: 1 }));
    }
    return mapValues(rows[0], (_, name) => joinRows(rows.map((row) => row[name]), manifest.outputs[name].shape?.indexOf(batch) ?? -1));
  }

  /** Yields token ids. `inputs` are an encoder's outputs; the other options are those of `Session.generate`. */
  async *generate(promptIds, { inputs, ...options } = {}) {
    const session = await this.start(inputs);
    try {
      yield* session.generate(promptIds, options);
    } finally {
      session.delete();
    }
  }

  /** A text with a cache of its own, which lasts from one turn of a chat to the next. Delete it when done. */
  async start(inputs = {}) {
    if (!this.manifest.decoder) throw new Error("generating needs a decoder that was exported with its cache");
    const session = new Session(this);
    try {
      await session.begin(readInputs(this.manifest, inputs));
      return session;
    } catch (error) {
      session.delete();
      throw error;
    }
  }

  delete() {
    this.compiled.delete();
  }

  async #encodeRow(row, sizes) {
    const { signatures, padded, outputs: ports } = this.manifest;
    const serves = ([dim, size]) => sizes[dim] === size || (sizes[dim] < size && padded.includes(dim));
    const key = Object.keys(signatures).find((key) => Object.entries(signatures[key]).every(serves));
    if (!key) {
      throw new RangeError(
        `no signature serves ${JSON.stringify(sizes)}: they have ${JSON.stringify(Object.values(signatures))}, ` +
          `and ${padded.join(", ") || "no dim"} may be padded. Convert again with --static-lengths`,
      );
    }
    const isUnusual = ([name, { usual }]) => usual !== null && row[name].data.some((value) => value !== usual);
    const isExact = Object.entries(signatures[key]).every(([dim, size]) => sizes[dim] === size);
    if (!isExact && Object.entries(this.manifest.inputs).some(isUnusual)) {
      throw new RangeError(
        `this model takes a padded text only at the sizes ${JSON.stringify(Object.values(signatures))}. ` +
          "Give each text alone, without padding",
      );
    }
    const [tensors, outputs] = [{}, {}];
    let results = {};
    try {
      for (const details of this.compiled.signatures[key].getInputDetails()) tensors[details.name] = upload(this, row, details);
      results = await this.compiled.run(key, tensors);
      for (const [name, port] of Object.entries(ports)) outputs[name] = await cutBack(results[name], port, sizes);
      return outputs;
    } finally {
      deleteAll(tensors, results);
    }
  }

  async #decodeRow(row, sizes, lastTokenOnly) {
    const { decoder, inputs, outputs: ports } = this.manifest;
    for (const [name, { data }] of Object.entries(row)) {
      const { purpose, usual } = inputs[name];
      if (usual !== null && data.some((value, index) => value !== (purpose === "positions" ? sizes.past + index : usual))) {
        throw new Error(`${name} must be that of a text without padding: a static decoder takes no other`);
      }
    }
    const [session, ids, logits] = [await this.start(row), [...row[decoder.tokens].data], []];
    try {
      for (const part of lastTokenOnly || !ids.length ? [ids] : ids.map((id) => [id])) {
        logits.push({ data: await session.feed(part), shape: [1, 1, decoder.vocabulary] });
      }
      const outputs = { [decoder.logits]: joinRows(logits, 1) };
      for (const [name, output] of Object.entries({ ...decoder.caches, ...decoder.encoder_caches })) {
        outputs[output] = await cutBack(session.held[name], ports[output], sizes);
      }
      return outputs;
    } finally {
      session.delete();
    }
  }
}

/** One text being read. The cache stays in LiteRT's memory: each step's outputs are the next one's inputs. */
class Session {
  /** How many tokens the cache holds. */
  position = 0;
  held = {};
  #unread = []; // the last token that was generated

  constructor(model) {
    this.model = model;
    this.plan = model.manifest.decoder;
  }

  async begin(feed) {
    const { model, plan, held } = this;
    const sizes = readSizes(model.manifest, feed);
    const room = model.manifest.signatures.decode.context ?? 0;
    if (sizes.batch > 1 || sizes.context > room) {
      throw new RangeError(`a text has a batch of 1 and at most ${room} encoder's positions, not ${JSON.stringify(sizes)}`);
    }
    this.#requireRoom(sizes.past);
    this.position = sizes.past;
    if (Object.keys(plan.encoder_caches).some((name) => !feed[name])) {
      const tensors = {};
      try {
        for (const details of model.compiled.signatures.start.getInputDetails()) tensors[details.name] = upload(model, feed, details);
        const results = await model.compiled.run("start", tensors);
        for (const [name, source] of Object.entries(plan.encoder_caches)) held[name] = results[source];
      } finally {
        deleteAll(tensors);
      }
    }
    for (const details of model.compiled.signatures.decode.getInputDetails()) {
      const { name, shape, supportedBufferTypes } = details;
      if (held[name] || name === plan.tokens || name === plan.positions) continue;
      const isEmpty = Object.hasOwn(plan.caches, name) && !sizes.past;
      held[name] = isEmpty ? new model.litert.Tensor(new Float32Array(count(shape)), shape) : upload(model, feed, details);
      // Or every step would send it to the GPU again.
      if (!supportedBufferTypes.has(held[name].bufferType)) held[name] = await held[name].moveTo([...supportedBufferTypes][0]);
    }
  }

  /** Appends these tokens to the text, and gives the logits of the next one. */
  async feed(ids) {
    let waiting = [...this.#unread, ...Array.from(ids, Number)];
    if (!waiting.length || !waiting.every((id) => Number.isInteger(id) && id >= 0 && id < this.plan.vocabulary)) {
      throw new RangeError(`give at least one token, with ids from 0 to ${this.plan.vocabulary - 1}`);
    }
    this.#requireRoom(waiting.length);
    this.#unread = [];
    for (let chunk; (chunk = this.#chunkFor(waiting.length - 1)); ) {
      await this.#call(`prefill_${chunk}`, waiting.splice(0, Math.min(chunk, waiting.length - 1)), chunk);
    }
    let logits;
    for (const id of waiting) logits = await this.#call("decode", [id], 1);
    return logits;
  }

  /** Greedy unless `temperature` is above 0. A stop token ends it, and is not yielded. A full cache throws a RangeError. */
  async *generate(promptIds, { maxTokens = 128, stopTokens = [], temperature = 0, topP = 1, random = Math.random } = {}) {
    for (let made = 0; made < maxTokens; made++) {
      const logits = await this.feed(made ? [] : promptIds);
      const id = temperature > 0 ? sample(logits, temperature, topP, random) : argmax(logits);
      this.#unread = [id];
      if (stopTokens.includes(id)) return;
      yield id;
    }
  }

  delete() {
    deleteAll(this.held);
  }

  #requireRoom(more) {
    if (this.position + more <= this.plan.cache_length) return;
    throw new RangeError(
      `the cache is full: it holds ${this.plan.cache_length} tokens, and the text has ${this.position + more}. ` +
        "Shorten the text, or convert with a larger --cache-length if the model allows it",
    );
  }

  /** The longest chunk that is more than half filled, or else the shortest; 0 if single steps are faster. */
  #chunkFor(tokens) {
    const chunks = Object.values(this.model.manifest.signatures).map((sizes) => sizes.fresh);
    const fitting = chunks.filter((chunk) => chunk > 1 && this.position + chunk <= this.plan.cache_length);
    const shortest = Math.min(...fitting);
    if (!fitting.length || tokens < Math.min(LEAST_WORTH_A_CHUNK, shortest)) return 0;
    return Math.max(shortest, ...fitting.filter((chunk) => chunk < 2 * tokens));
  }

  async #call(key, ids, chunk) {
    const { model, plan, held } = this;
    const own = {
      [plan.tokens]: new model.litert.Tensor(Int32Array.from({ length: chunk }, (_, index) => ids[index] ?? 0), [1, chunk]),
      [plan.positions]: new model.litert.Tensor(Int32Array.from({ length: chunk }, (_, index) => this.position + index), [chunk]),
    };
    let results = {};
    try {
      results = await model.compiled.run(key, { ...held, ...own });
      for (const [name, source] of Object.entries(plan.caches)) [held[name], results[source]] = [results[source], held[name]];
      this.position += ids.length;
      return await results[plan.logits]?.data();
    } finally {
      deleteAll(own, results);
    }
  }
}

function argmax(logits) {
  let best = 0;
  for (let id = 1; id < logits.length; id++) if (logits[id] > logits[best]) best = id;
  return best;
}

function sample(logits, temperature, topP, random) {
  const highest = logits[argmax(logits)];
  const weights = logits.map((logit) => Math.exp((logit - highest) / temperature));
  const total = weights.reduce((sum, weight) => sum + weight);
  // A token lighter than this cannot be among the likeliest that make up topP, so it need not be sorted.
  const lightest = Math.min(1, (total * (1 - topP)) / weights.length);
  const ids = [...weights.keys()].filter((id) => weights[id] >= lightest);
  if (topP < 1) ids.sort((a, b) => weights[b] - weights[a]);
  let [kept, mass] = [0, 0];
  do mass += weights[ids[kept++]];
  while (kept < ids.length && mass < topP * total);
  let left = random() * mass;
  return ids.slice(0, kept).find((id) => (left -= weights[id]) < 0) ?? ids[kept - 1];
}

// Sizes

const count = (shape) => shape.reduce((product, size) => product * size, 1);
const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));

function evaluate(size, sizes) {
  if (!Array.isArray(size)) return typeof size === "string" ? sizes[size] : size;
  return size.slice(1).map((operand) => evaluate(operand, sizes)).reduce(OPERATORS[size[0]]);
}

/** The dims of these inputs, which must agree on them and meet the model's requirements. */
function readSizes(manifest, feed) {
  const sizes = manifest.decoder ? { past: 0 } : {};
  for (const [name, { shape }] of Object.entries(feed)) {
    manifest.inputs[name].shape.forEach((dim, axis) => typeof dim === "string" && (sizes[dim] = shape[axis]));
  }
  for (const [name, { shape }] of Object.entries(feed)) {
    const wanted = manifest.inputs[name].shape;
    if (String(wanted.map((dim) => evaluate(dim, sizes))) !== String(shape)) {
      throw new RangeError(`${name} has the shape [${shape}], which is not ${JSON.stringify(wanted)} with ${JSON.stringify(sizes)}`);
    }
  }
  for (const { excess, equality, text } of manifest.requires) {
    const value = evaluate(excess, sizes);
    if (value < 0 || (equality && value)) throw new RangeError(`the model requires that ${text}, and was given ${JSON.stringify(sizes)}`);
  }
  return sizes;
}

// Arrays: { data, shape }

function readInputs(manifest, inputs) {
  return mapValues(inputs, (array, name) => {
    if (!Object.hasOwn(manifest.inputs, name)) throw new Error(`the model has no input ${name}. It has: ${Object.keys(manifest.inputs).join(", ")}`);
    if (!array?.shape || array.data?.length !== count(array.shape)) {
      throw new TypeError(`${name} must be { data, shape }, with as many values in data as the shape has places`);
    }
    const Type = manifest.inputs[name].dtype === "float32" ? Float32Array : Int32Array;
    const data = array.data instanceof Type ? array.data : Type.from(array.data, Number);
    if (Type === Int32Array && data !== array.data && data.some((value, index) => value !== Number(array.data[index]))) {
      throw new RangeError(`${name} holds a value that is not a 32-bit integer`);
    }
    // LiteRT.js only logs a lookup that fails, and gives zeros.
    const { limit } = manifest.inputs[name];
    if (limit && data.some((id) => id >= limit || id < -limit)) {
      throw new RangeError(`${name} holds an id past its table of ${limit}. Use the model's own tokenizer`);
    }
    return { data, shape: [...array.shape] };
  });
}

/** A merged decoder whose switch is off does not read its caches. */
function withoutIgnoredCaches({ inputs }, feed) {
  const isOff = Object.entries(feed).some(([name, { data }]) => inputs[name].purpose === "use_cache" && !data[0]);
  return Object.fromEntries(Object.entries(feed).filter(([name]) => !(isOff && ["cache", "encoder_cache"].includes(inputs[name].purpose))));
}

/** Padded or cut at the end of each axis. */
function fit(array, shape, padding = 0) {
  if (String(array.shape) === String(shape)) return array;
  const data = new array.data.constructor(count(shape)).fill(padding);
  const last = shape.findLastIndex((size, axis) => size !== array.shape[axis]);
  const inner = count(shape.slice(last + 1));
  (function copy(axis, from, to) {
    const [old, fresh] = [array.shape[axis], shape[axis]];
    if (axis === last) return data.set(array.data.subarray(from * old * inner, (from * old + Math.min(old, fresh)) * inner), to * fresh * inner);
    for (let index = 0; index < Math.min(old, fresh); index++) copy(axis + 1, from * old + index, to * fresh + index);
  })(0, 0, 0);
  return { data, shape };
}

function takeRow(array, axis, row) {
  if (axis < 0) return array;
  const [shape, inner] = [array.shape.map((size, at) => (at === axis ? 1 : size)), count(array.shape.slice(axis + 1))];
  const data = new array.data.constructor(count(shape));
  for (let outer = 0; outer * inner < data.length; outer++) {
    const start = (outer * array.shape[axis] + row) * inner;
    data.set(array.data.subarray(start, start + inner), outer * inner);
  }
  return { data, shape };
}

function joinRows(rows, axis) {
  if (axis < 0) return rows[0];
  const [shape, inner] = [rows[0].shape.map((size, at) => (at === axis ? rows.length : size)), count(rows[0].shape.slice(axis + 1))];
  const data = new rows[0].data.constructor(count(shape));
  rows.forEach((row, index) => {
    for (let outer = 0; outer * inner < row.data.length; outer++) {
      data.set(row.data.subarray(outer * inner, (outer + 1) * inner), (outer * rows.length + index) * inner);
    }
  });
  return { data, shape };
}

// LiteRT's tensors

function upload({ litert, manifest }, feed, { name, shape }) {
  if (!feed[name]) throw new Error(`the input ${name} is missing`);
  return new litert.Tensor(fit(feed[name], [...shape], manifest.inputs[name].padding).data, shape);
}

async function cutBack(tensor, port, sizes) {
  const whole = { data: await tensor.data(), shape: [...tensor.type.layout.dimensions] };
  const { data, shape } = fit(whole, whole.shape.map((size, axis) => evaluate(port.shape?.[axis] ?? size, sizes)));
  return { data: port.dtype === "bool" ? Uint8Array.from(data) : data, shape };
}

function deleteAll(...groups) {
  for (const tensor of groups.flatMap(Object.values)) tensor.delete();
}
