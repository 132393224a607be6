// Which token may come next, by the model's generation settings.

/** Penalises repeats, and gives -Infinity to each token that may not come next. It changes the logits in place. */
export function applyRules(logits, rules, prompt, generated) {
  const step = generated.length;
  if (step < rules.forced.length) {
    const best = rules.forced[step].reduce((best, id) => (logits[id] > logits[best] ? id : best));
    logits.fill(-Infinity)[best] = 0;
    return logits;
  }
  const sequence = [...prompt, ...generated];
  const penalty = rules.repetition_penalty;
  for (const id of new Set(penalty === 1 ? [] : sequence)) {
    logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  }
  const isTooShort = sequence.length < rules.min_length || step < rules.min_new_tokens;
  const banned = [
    ...rules.suppress,
    ...completingAnNgram(sequence, rules.no_repeat_ngram_size),
    ...rules.bad_words.filter((word) => endsWith(sequence, word.slice(0, -1))).map((word) => word.at(-1)),
    ...(step === rules.forced.length ? rules.suppress_first : []),
    ...(isTooShort ? rules.stop : []),
  ];
  for (const id of banned) logits[id] = -Infinity; // a typed array ignores an id that it does not have
  return logits;
}

const endsWith = (sequence, tail) => tail.every((id, at) => sequence.at(at - tail.length) === id);

/** The tokens that would end a run of `size` tokens which the sequence already has. */
function completingAnNgram(sequence, size) {
  if (!size) return [];
  const tail = sequence.slice(sequence.length - size + 1);
  const followsTail = (end) => end >= size - 1 && tail.every((id, at) => sequence[end - size + 1 + at] === id);
  return sequence.filter((_, end) => followsTail(end));
}
