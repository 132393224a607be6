// A decoder of fixed shapes: a prompt goes through the prefill signatures in chunks, and its last token takes a step.
// The state stays in LiteRT's memory: a call's outputs are written into it, or replace it.
import { joinAlong, mapValues } from "./arrays.mjs";
import { arrayOf } from "./litert_file.mjs";
import { embeddingRows, PLACEHOLDER, tokensOf } from "./session.mjs";
import { chooseChunk, readSizes } from "./sizes.mjs";
import { carryOver } from "./state.mjs";

export class StaticDecoder {
  position = 0;
  held = {};

  constructor(file) {
    const { decoder: plan, signatures } = file.manifest;
    this.file = file;
    this.plan = plan;
    this.carried = { ...plan.caches, ...plan.states };
    this.chunks = Object.values(signatures).flatMap(({ fresh }) => (fresh > 1 ? [fresh] : []));
    this.vocabulary = plan.vocabulary;
    this.takesIds = Boolean(plan.tokens);
    this.width = file.inputsOf("decode").find(({ name }) => name === plan.embeddings)?.shape[2] ?? 0;
  }

  /** `given` has an encoder's states and mask, or state to go on from. */
  static async begin(file, given) {
    const decoder = new StaticDecoder(file);
    try {
      await decoder.#begin(given);
      return decoder;
    } catch (error) {
      decoder.delete();
      throw error;
    }
  }

  async #begin(given) {
    const { file, plan, held } = this;
    const sizes = readSizes(file.manifest, given);
    const room = file.manifest.signatures.decode.context ?? 0;
    if (sizes.batch > 1 || sizes.context > room) {
      throw new RangeError(
        `a text has a batch of 1 and at most ${room} encoder's positions, not ${JSON.stringify(sizes)}`,
      );
    }
    this.requireRoom(sizes.past);
    this.position = sizes.past;
    const feed = { ...given };
    for (const [name, { purpose }] of Object.entries(file.manifest.inputs)) {
      if (purpose !== "encoder_mask" || !sizes.context) continue;
      feed[name] ??= { data: new Int32Array(sizes.context).fill(1), shape: [1, sizes.context] };
      if (!feed[name].data.some((value) => Number(value))) {
        throw new RangeError(`${name} hides all of the encoder's states. Show at least one`);
      }
    }
    if (Object.keys(plan.encoder_caches).some((name) => !feed[name])) {
      await file.call("start", {}, feed, (outputs) => carryOver(plan.encoder_caches, held, outputs));
    }
    for (const details of file.inputsOf("decode")) {
      const { name } = details;
      if (held[name] || [plan.tokens, plan.embeddings, plan.positions].includes(name)) continue;
      const isZero = Object.hasOwn(plan.caches, name) ? !sizes.past : Object.hasOwn(this.carried, name) && !feed[name];
      held[name] = await (isZero ? file.zeros(details) : file.uploadToKeep(feed, details));
    }
  }

  requireRoom(more) {
    if (this.position + more <= this.plan.cache_length) return;
    throw new RangeError(
      `the cache is full: it holds ${this.plan.cache_length} tokens, and the text has ${this.position + more}. ` +
        "Shorten the text, or convert with a larger --cache-length if the model allows it",
    );
  }

  /** Reads a chunk of these tokens, or one. After the last, it gives the `logits`, and the outputs in `wanted`. */
  async advance(tokens, wanted = []) {
    const { file, plan, width, position } = this;
    const chunk = chooseChunk(tokens.length - 1, plan.cache_length - position, this.chunks, plan.pads_chunks);
    const length = chunk || 1;
    const taken = tokens.slice(0, Math.min(chunk, tokens.length - 1) || 1);
    const positionAt = (at) => (at < taken.length ? position + at : (plan.padding_position ?? position + at));
    const feed = {};
    feed[plan.positions] = { data: Int32Array.from({ length }, (_, at) => positionAt(at)), shape: [length] };
    if (plan.tokens) {
      feed[plan.tokens] = { data: Int32Array.from({ length }, (_, at) => taken[at]?.id ?? 0), shape: [1, length] };
    }
    if (width) feed[plan.embeddings] = { data: embeddingRows(taken, length, width), shape: [1, length, width] };
    return file.call(chunk ? `prefill_${chunk}` : "decode", this.held, feed, async (outputs) => {
      const isLast = taken.length === tokens.length;
      const logits = isLast ? await outputs[plan.logits].data() : undefined;
      const others = {};
      for (const name of isLast ? wanted : []) others[name] = await arrayOf(outputs[name]);
      const replaced = { ...this.carried };
      for (const [name, axis] of Object.entries(plan.cache_axes ?? {})) {
        await file.writeEntries(this.held[name], outputs[replaced[name]], axis, position, taken.length);
        delete replaced[name];
      }
      carryOver(replaced, this.held, outputs);
      this.position += taken.length;
      return { count: taken.length, logits, others };
    });
  }

  /** A cache is masked past the position, so it can go back. Other state can only start again. */
  async forget(count) {
    const states = this.file.inputsOf("decode").filter(({ name }) => Object.hasOwn(this.plan.states ?? {}, name));
    for (const details of states) {
      this.held[details.name].delete();
      this.held[details.name] = await this.file.zeros(details);
    }
    this.position = states.length ? 0 : this.position - count;
    return !states.length;
  }

  delete() {
    for (const [name, tensor] of Object.entries(this.held)) {
      if (Object.hasOwn(this.plan.caches, name)) this.file.recycle(name, tensor);
      else tensor.delete();
    }
    this.held = {};
  }
}

/** What the ONNX model gives for one row of a batch. Only "decode" has outputs, so each position's take a step. */
export async function decodeRow(file, row, sizes, lastTokenOnly) {
  const { decoder: plan, inputs, outputs: ports } = file.manifest;
  const wanted = plan.other_outputs ?? [];
  let rowsToKeep = lastTokenOnly ? 1 : 0;
  for (const [name, { data }] of Object.entries(row)) {
    const { purpose, usual } = inputs[name];
    const required = (at) => (purpose === "positions" ? sizes.past + (at % sizes.fresh) : usual);
    if (purpose === "logits_to_keep") rowsToKeep ||= data[0];
    else if (usual !== null && data.some((value, at) => value !== required(at))) {
      throw new Error(`${name} must be that of a text without padding: a static decoder takes no other`);
    }
  }
  const decoder = await StaticDecoder.begin(file, row);
  try {
    const tokens = tokensInRow(row[plan.tokens], row[plan.embeddings], decoder);
    decoder.requireRoom(tokens.length);
    const isOneRead = lastTokenOnly && !(plan.last_token_only && wanted.length);
    const steps = [];
    for (const waiting of isOneRead ? [tokens] : tokens.map((token) => [token])) {
      let step;
      while (waiting.length) {
        step = await decoder.advance(waiting, wanted);
        waiting.splice(0, step.count);
      }
      steps.push(step);
    }
    const logits = steps.slice(-rowsToKeep).map(({ logits }) => ({ data: logits, shape: [1, 1, plan.vocabulary] }));
    const lastSizes = { ...sizes, past: decoder.position - steps.length, fresh: steps.length };
    const others = mapValues(steps[0].others, (_, name) => {
      const joined = joinAlong(
        steps.map((step) => step.others[name]),
        ports[name].shape?.indexOf("fresh") ?? -1,
      );
      return file.cutBack(joined, name, lastSizes);
    });
    const outputs = { [plan.logits]: joinAlong(logits, 1), ...others };
    for (const [name, output] of Object.entries({ ...decoder.carried, ...plan.encoder_caches })) {
      outputs[output] = file.cutBack(await arrayOf(decoder.held[name]), output, sizes);
    }
    return outputs;
  } finally {
    decoder.delete();
  }
}

/** In a feed, the embeddings have a row for every token, which is read where the id is -1. */
function tokensInRow(ids, embeddings, decoder) {
  const all = ids?.data ?? Array(embeddings.shape[1]).fill(PLACEHOLDER);
  if (!all.length) throw new RangeError("give at least one token");
  const rowAt = (at) => embeddings?.data.subarray(at * decoder.width, (at + 1) * decoder.width);
  return [...all].flatMap((id, at) => tokensOf([id], id === PLACEHOLDER ? rowAt(at) : undefined, decoder));
}
