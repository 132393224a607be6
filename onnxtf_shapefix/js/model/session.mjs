// The token loop, and what a model has in every runtime.
import { nextTask } from "./next_task.mjs";
import { sample } from "./sampling.mjs";

/** The id of a token whose embedding the caller gives. */
export const PLACEHOLDER = -1;
export const NOT_A_DECODER = "generating needs a decoder: token ids of dynamic length in, and logits out";

/** Pairs each id with its embedding, if it has one, and checks both against the decoder. */
export function tokensOf(ids, embeddings, { vocabulary, takesIds, width }) {
  if (typeof ids === "string" || typeof ids?.length !== "number") {
    throw new TypeError("the prompt is a list of token ids. For text, use text.mjs or the model's tokenizer");
  }
  const rows = embeddings?.data ?? embeddings ?? [];
  let used = 0;
  const tokens = Array.from(ids, Number).map((id) => {
    if (id === PLACEHOLDER && width) return { id, embedding: rows.slice(width * used, width * ++used) };
    if (!takesIds) {
      throw new TypeError(
        "this decoder takes embeddings, and no token ids. Convert its folder, which has embed_tokens, or give `embed`",
      );
    }
    if (Number.isInteger(id) && id >= 0 && id < vocabulary) return { id };
    throw new RangeError(`give at least one token, with ids from 0 to ${vocabulary - 1}`);
  });
  if (rows.length !== used * width) {
    throw new RangeError(
      width ? `give one embedding of ${width} values for each id of -1` : "this decoder takes no embeddings",
    );
  }
  return tokens;
}

/** The embeddings of these tokens as `length` rows, with zeros where there is none. */
export function embeddingRows(tokens, length, width) {
  const data = new Float32Array(length * width);
  for (const [index, { embedding }] of tokens.entries()) if (embedding) data.set(embedding, index * width);
  return data;
}

/** Refuses a call while another is under way, and frees nothing under a call's feet. */
export class OneCallAtATime {
  #isBusy = false;
  #isDeleted = false;
  #free;

  constructor(free) {
    this.#free = free;
  }

  async run(work) {
    if (this.#isDeleted) throw new Error("this session was deleted");
    if (this.#isBusy) throw new Error("this session is busy with another call. Await that, or start another session");
    this.#isBusy = true;
    try {
      return await work();
    } finally {
      this.#isBusy = false;
      if (this.#isDeleted) this.#free();
    }
  }

  delete() {
    if (!this.#isDeleted && !this.#isBusy) this.#free();
    this.#isDeleted = true;
  }
}

/**
 * One sequence that a decoder reads. The runtime's `decoder` holds its state, and has:
 * `advance(tokens)`, which reads the first few and gives their `count`, and the `logits` if that was all;
 * `requireRoom(count)`; `forget(count)`, which drops the last tokens or else all, and says whether it could; `delete()`.
 */
export class Session {
  #decoder;
  #calls;
  #read = []; // the ids that the state holds
  #unread = []; // the last token that was generated, or the rest of a prompt that was interrupted
  #owner = {}; // the call that last changed the sequence

  constructor(decoder) {
    this.#decoder = decoder;
    this.#calls = new OneCallAtATime(() => decoder.delete());
  }

  /** How many tokens the cache holds. */
  get position() {
    return this.#decoder.position;
  }

  /** Appends these tokens, and gives the logits of the next one. `embeddings` has a row for each id of -1. */
  feed(ids, { embeddings = undefined, signal = undefined } = {}) {
    return this.#calls.run(() => this.#append(tokensOf(ids, embeddings, this.#decoder), {}, signal));
  }

  /** Yields token ids, greedily unless `temperature` is above 0. A stop token ends it, and is not yielded. */
  async *generate(promptIds, options) {
    const { maxTokens = 128, stopTokens = [], temperature = 0, topP = 1, random = Math.random } = options ?? {};
    const { signal, embeddings, embed, adjustLogits } = options ?? {};
    if (!(temperature >= 0 && temperature < Infinity && topP > 0 && topP <= 1 && maxTokens >= 0)) {
      throw new RangeError("maxTokens and temperature cannot be negative, and topP is above 0 and at most 1");
    }
    const stops = new Set(Array.from(stopTokens, Number));
    const generated = [];
    const owner = {};
    const tokens = async (ids, rows) => {
      if (!embed) return tokensOf(ids, rows, this.#decoder);
      const found = tokensOf(ids, rows, { ...this.#decoder, takesIds: true });
      for (const token of found) token.embedding ??= await embed(token.id);
      return found.flatMap(({ embedding }) => tokensOf([PLACEHOLDER], embedding, this.#decoder));
    };
    const step = async () => {
      if (generated.length && this.#owner !== owner) throw new Error("another call has taken over this session");
      const logits = await this.#append(generated.length ? [] : await tokens(promptIds, embeddings), owner, signal);
      const id = sample(adjustLogits?.(logits, generated) ?? logits, temperature, topP, random);
      this.#unread = await tokens([id]);
      return id;
    };
    while (generated.length < maxTokens) {
      const id = await this.#calls.run(step);
      if (stops.has(id)) return;
      generated.push(id);
      yield id;
    }
  }

  /** Keeps as much of the sequence as these ids begin with, and gives the rest of them, to be fed next. */
  keepPrefix(ids) {
    return this.#calls.run(async () => {
      const same = (at) => at < ids.length - 1 && this.#read[at] === Number(ids[at]) && this.#read[at] !== PLACEHOLDER;
      let kept = 0;
      while (same(kept)) kept++;
      if (kept < this.#read.length && !(await this.#decoder.forget(this.#read.length - kept))) kept = 0;
      this.#read.length = kept;
      this.#unread = [];
      this.#owner = {};
      return Array.from(ids, Number).slice(kept);
    });
  }

  delete() {
    this.#calls.delete();
  }

  async #append(tokens, owner, signal) {
    signal?.throwIfAborted();
    const waiting = [...this.#unread, ...tokens];
    if (!waiting.length) throw new RangeError("give at least one token");
    this.#decoder.requireRoom(waiting.length);
    this.#unread = waiting;
    this.#owner = owner;
    for (;;) {
      await nextTask();
      signal?.throwIfAborted();
      const { count, logits } = await this.#decoder.advance(waiting);
      for (const { id } of waiting.splice(0, count)) this.#read.push(id);
      if (!waiting.length) return logits;
    }
  }
}

/** Yields token ids from a session of their own. `inputs` go to `start`, and the other options to its `generate`. */
export async function* generateOnce(model, promptIds, { inputs = undefined, ...options } = {}) {
  const session = await model.start(inputs);
  try {
    if (!session.generate) throw new Error(NOT_A_DECODER);
    yield* session.generate(promptIds, options);
  } finally {
    session.delete();
  }
}
