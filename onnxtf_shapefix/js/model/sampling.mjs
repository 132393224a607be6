// Chooses the next token from its logits.

export function argmax(logits) {
  let best = 0;
  for (let id = 0; id < logits.length; id++) {
    if (logits[id] > logits[best]) best = id;
    else if (Number.isNaN(logits[id])) throw new Error("the decoder gave logits that are not numbers");
  }
  return best;
}

/** The likeliest token at a temperature of 0. Otherwise a draw from the fewest tokens that add up to `topP`. */
export function sample(logits, temperature, topP, random) {
  const best = argmax(logits);
  if (temperature === 0) return best;
  const weights = Float64Array.from(logits, (logit) => Math.exp((logit - logits[best]) / temperature));
  const total = weights.reduce((sum, weight) => sum + weight);
  // A token lighter than this cannot be among the likeliest that make up topP, so it need not be sorted.
  const lightest = Math.min(1, (total * (1 - topP)) / weights.length);
  const ids = [...weights.keys()].filter((id) => weights[id] >= lightest && weights[id] > 0);
  if (topP < 1) ids.sort((a, b) => weights[b] - weights[a]);
  let kept = 0;
  let mass = 0;
  do mass += weights[ids[kept++]];
  while (kept < ids.length && mass < topP * total);
  let left = random() * mass;
  for (const id of ids.slice(0, kept)) {
    left -= weights[id];
    if (left < 0) return id;
  }
  return ids[kept - 1];
}
