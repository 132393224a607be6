// Greedy decoding with a converted decoder and its KV cache. The names are those of Hugging Face's exports.
const CACHE = "past_key_values";

export class Decoder {
  constructor(model) {
    this.model = model;
    this.inputs = model.inputs.map((input, index) => ({ name: model.inputNodes[index], shape: input.shape }));
    this.caches = this.inputs.filter(({ name }) => name.startsWith(CACHE));
    if (!this.caches.length) throw new Error(`the model has no ${CACHE} inputs: export it with its cache`);
    this.outputs = ["logits", ...this.caches.map(({ name }) => name.replace(CACHE, "present"))];
    this.merged = this.inputs.some(({ name }) => name === "use_cache_branch");
  }

  // Yields one token id at a time. Leaving the loop early frees the cache too.
  async *generate(prompt, count) {
    let cache = this.caches.map(({ shape }) => tf.zeros([1, shape[1], 0, shape[3]]));
    try {
      for (let step = 0, ids = prompt, past = 0; step < count; step++) {
        const [logits, ...present] = await this.run(ids, past, cache);
        tf.dispose(cache);
        cache = present;
        const best = tf.tidy(() => logits.slice([0, logits.shape[1] - 1, 0]).argMax(2));
        past += ids.length;
        ids = Array.from(await best.data());
        tf.dispose([logits, best]);
        yield ids[0];
      }
    } finally {
      tf.dispose(cache);
    }
  }

  async run(ids, past, cache) {
    const row = (values) => tf.tensor2d([values], [1, values.length], "int32");
    const fresh = {
      input_ids: row(ids),
      attention_mask: row(Array(past + ids.length).fill(1)),
      position_ids: row(ids.map((_, index) => past + index)),
      use_cache_branch: tf.tensor1d([past > 0], "bool"),
    };
    const cached = Object.fromEntries(this.caches.map(({ name }, index) => [name, cache[index]]));
    const feed = Object.fromEntries(this.inputs.map(({ name }) => [name, fresh[name] ?? cached[name]]));
    try {
      // execute is faster, but cannot run a merged decoder's If.
      return await this.model[this.merged ? "executeAsync" : "execute"](feed, this.outputs);
    } finally {
      tf.dispose(fresh);
    }
  }
}
