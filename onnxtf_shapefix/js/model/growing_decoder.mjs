// A decoder with dynamic lengths in TF.js, whose cache grows with the sequence. It stays on the backend.
import { embeddingRows } from "./session.mjs";
import { carryOver } from "./state.mjs";

export class GrowingDecoder {
  position = 0;
  #tokens = []; // a decoder without state reads them all again at each step
  #held;

  /** `given` has the tensors that the loop cannot make up: an encoder's states and mask. */
  constructor(model, given) {
    const { spec, inputs, outputs } = model;
    this.model = model;
    this.tf = model.tf;
    this.states = spec.states;
    this.hasState = spec.states.some(({ kind }) => kind !== "from_encoder");
    this.#held = given;
    const [ids, embeddings] = [this.#named("tokens"), this.#named("embeddings")];
    this.tokensName = ids ?? embeddings ?? "";
    this.takesIds = Boolean(ids);
    this.width = embeddings ? inputs[embeddings].shape[2] : 0;
    this.vocabulary = outputs[spec.logits].shape?.at(-1) ?? Infinity;
    // A model that was exported for a fixed batch gets the sequence in every row.
    this.batch = inputs[this.tokensName].shape[0] ?? 1;
    this.position = this.#pastIn(given);
  }

  /** The graph checks its own bounds. */
  requireRoom() {}

  async advance(waiting) {
    const { tf, model } = this;
    // A merged decoder's branch with a cache is traced for one token.
    const taken = this.position && this.#named("use_cache") ? waiting.slice(0, 1) : waiting;
    const fresh = this.hasState ? taken : [...this.#tokens, ...taken];
    const updated = this.states.filter(({ kind, input }) => kind !== "from_encoder" || !this.#held[input]);
    const made = this.#make(this.#held, this.batch, this.hasState ? this.position : 0, fresh.length, fresh);
    let outputs = {};
    try {
      const names = [model.spec.logits, ...updated.map(({ output }) => output)];
      outputs = await model.execute({ ...made, ...this.#held }, names).catch((cause) => {
        // TF.js has no Assert, so a bound shows as a Reshape that fails.
        if (!/size.*must match|match the old/i.test(cause.message)) throw cause;
        throw new RangeError(`a text of ${this.position + taken.length} tokens is longer than this model allows`, {
          cause,
        });
      });
      const all = outputs[model.spec.logits];
      outputs[""] = tf.slice(all, [0, all.shape[1] - 1, 0], [1, 1, -1]);
      const logits = Float32Array.from(await outputs[""].data());
      carryOver(Object.fromEntries(updated.map(({ input, output }) => [input, output])), this.#held, outputs);
      this.position += taken.length;
      if (!this.hasState) this.#tokens = fresh;
      return { count: taken.length, logits };
    } finally {
      tf.dispose([made, outputs]);
    }
  }

  /** A cache with an entry for each token is cut. Other state can only start again. */
  async forget(count) {
    const carried = this.states.filter(({ kind }) => kind !== "from_encoder");
    const holdsAll = ({ kind, input }) =>
      kind === "appended" && this.#held[input].shape[this.#lengthAxis(input)] === this.position;
    const canCut = carried.every(holdsAll);
    const length = canCut ? this.position - count : 0;
    for (const { input } of carried) {
      const old = this.#held[input];
      const sizes = old.shape.map((size, axis) => (axis === this.#lengthAxis(input) ? length : size));
      if (length) this.#held[input] = this.tf.slice(old, Array(sizes.length).fill(0), sizes);
      else delete this.#held[input];
      old.dispose();
    }
    this.position = length;
    this.#tokens = this.#tokens.slice(0, length);
    return canCut;
  }

  delete() {
    this.tf.dispose(this.#held);
  }

  /** Tensors for the mask, the positions and the state that a caller of `run` left out. */
  missingInputs(given) {
    if (!given[this.tokensName]) return {};
    const [batch, length] = given[this.tokensName].shape;
    return this.#make(given, batch, this.#pastIn(given), length);
  }

  #named(purpose) {
    return Object.keys(this.model.inputs).find((name) => this.model.inputs[name].purpose === purpose);
  }

  /** The last dynamic axis of an input is a length. */
  #lengthAxis(name) {
    return this.model.inputs[name].shape.lastIndexOf(null);
  }

  #pastIn(given) {
    const caches = this.states.filter(({ kind, input }) => kind === "appended" && given[input]);
    return Math.max(0, ...caches.map(({ input }) => given[input].shape[this.#lengthAxis(input)]));
  }

  /** A tensor for each input that is not given, to read `length` tokens after `past` others. */
  #make(given, batch, past, length, tokens) {
    const { tf, width } = this;
    const source = given[this.#named("encoder_states") ?? this.#named("encoder_cache") ?? ""];
    const make = (name, { purpose, dtype, shape }) => {
      const sizes = shape.map((size) => size ?? batch);
      const repeated = (row) => tf.tensor(row, [row.length], dtype).broadcastTo([...sizes.slice(0, -1), row.length]);
      switch (purpose) {
        case "tokens":
          return tokens && repeated(tokens.map(({ id }) => id));
        case "embeddings":
          return tf.tensor(embeddingRows(tokens ?? [], length, width), [1, length, width]).tile([batch, 1, 1]);
        case "mask":
          return tf.ones([...sizes.slice(0, -1), past + length], dtype);
        case "positions":
          return repeated(Array.from({ length }, (_, at) => past + at));
        case "use_cache":
          return tf.fill(Array(shape.length).fill(1), past ? 1 : 0, dtype);
        case "logits_to_keep":
          return tf.fill(sizes, tokens ? 1 : 0, dtype);
        case "encoder_mask":
          return source && tf.ones([batch, source.shape.at(-2)], dtype);
        case "encoder_states":
          return undefined;
        case "state":
          return tf.zeros(sizes, dtype);
        default: {
          const axis = this.#lengthAxis(name);
          if (purpose !== "other") sizes[axis] = 0;
          else if (axis > 0) sizes[axis] = length;
          return tf.zeros([...sizes], dtype);
        }
      }
    };
    const missing = Object.entries(this.model.inputs).filter(([name]) => !given[name]);
    return tf.tidy(() => Object.fromEntries(missing.map(([name, port]) => [name, make(name, port)])));
  }
}
