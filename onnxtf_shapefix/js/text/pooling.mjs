// Makes one vector of the vectors of a text's tokens, as sentence-transformers does.

/** By mode, the weight of the token at an index, among those from `first` up to `length`. */
const WEIGHTS = {
  cls: (at) => (at === 0 ? 1 : 0),
  lasttoken: (at, _, length) => (at === length - 1 ? 1 : 0),
  mean: (at, first, length) => (at < first ? 0 : 1 / (length - first)),
  mean_sqrt_len_tokens: (at, first, length) => (at < first ? 0 : 1 / Math.sqrt(length - first)),
  weightedmean: (at, first, length) => (at < first ? 0 : (2 * (at + 1)) / ((length - first) * (length + first + 1))),
};

/** Pools `data`, which has a row of `width` for each token, by each mode. Tokens before `first` are a prefix. */
export function pool(data, width, modes, first = 0) {
  const length = data.length / width;
  const pooled = new Float32Array(modes.length * width);
  for (const [index, mode] of modes.entries()) {
    if (mode !== "max" && !Object.hasOwn(WEIGHTS, mode)) {
      throw new RangeError(`pooling is one of max, ${Object.keys(WEIGHTS).join(", ")}, and not ${mode}`);
    }
    const vector = new Float64Array(width).fill(mode === "max" ? -Infinity : 0);
    for (let at = mode === "max" ? first : 0; at < length; at++) {
      const row = data.subarray(at * width, (at + 1) * width);
      const weight = WEIGHTS[mode]?.(at, first, length);
      if (mode === "max") for (let i = 0; i < width; i++) vector[i] = Math.max(vector[i], row[i]);
      else if (weight) for (let i = 0; i < width; i++) vector[i] += weight * row[i];
    }
    pooled.set(vector, index * width);
  }
  return pooled;
}

export function normalized(vector) {
  const norm = Math.max(Math.sqrt(vector.reduce((sum, value) => sum + value * value, 0)), 1e-12);
  return vector.map((value) => value / norm);
}
