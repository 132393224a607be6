// State that a runtime holds between calls.

/** Makes each of these outputs the next value of its input. The old values take their place, to be deleted. */
export function carryOver(pairs, held, outputs) {
  for (const [name, source] of Object.entries(pairs)) {
    const old = held[name];
    held[name] = outputs[source];
    if (old) outputs[source] = old;
    else delete outputs[source];
  }
}

export function requireNoState(states, inputs) {
  const state = Object.keys(states).find((name) => Object.hasOwn(inputs, name));
  if (state) throw new Error(`a stream keeps ${state} itself. Give its first value to start`);
}
