// A decoder of fixed shapes that was exported without its cache: each step reads the whole sequence again.

export class StatelessDecoder {
  takesIds = true;
  width = 0;
  #ids = [];
  #model;
  #given;

  /** `given` has an encoder's states and mask. The model's first output is the logits. */
  constructor(model, given) {
    this.#model = model;
    this.#given = given;
    this.vocabulary = Object.values(model.outputs)[0].shape.at(-1);
  }

  get position() {
    return this.#ids.length;
  }

  /** `run` refuses a length that no signature takes. */
  requireRoom() {}

  async advance(tokens) {
    const { inputs, outputs } = this.#model;
    const ids = [...this.#ids, ...tokens.map(({ id }) => id)];
    const states = Object.entries(this.#given).find(([name]) => inputs[name].purpose === "encoder_states")?.[1];
    const rows = {
      tokens: ids,
      mask: ids.map(() => 1),
      positions: ids.map((_, at) => at),
      other: ids.map(() => 0),
      encoder_mask: states && Array(states.shape[1]).fill(1),
    };
    const feed = { ...this.#given };
    for (const [name, { purpose }] of Object.entries(inputs)) {
      if (rows[purpose]) feed[name] ??= { data: rows[purpose], shape: [1, rows[purpose].length] };
    }
    const { data } = (await this.#model.run(feed))[Object.keys(outputs)[0]];
    this.#ids = ids;
    return { count: tokens.length, logits: data.slice(-this.vocabulary) };
  }

  forget(count) {
    this.#ids.length -= count;
    return true;
  }

  delete() {}
}
