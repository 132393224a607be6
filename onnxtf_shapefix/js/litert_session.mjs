// Runs a model that model.mjs has loaded. The same code serves under Node and in a page;
// `io` reads and writes the files that the tensors are in.
const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

export function openSession(model, io) {
  async function run({ inputs, prompt, count, lastTokenOnly }) {
    const feed = {};
    for (const [index, { name, dtype, shape }] of inputs.entries()) {
      feed[name] = { data: new ARRAYS[dtype](await io.readTensor(`in${index}`)), shape };
    }
    const [tokens, outputs] = [[], []];
    if (prompt) {
      for await (const id of model.generate(prompt, { inputs: feed, maxTokens: count })) tokens.push(id);
      return { tokens };
    }
    for (const [name, { data, shape }] of Object.entries(await model.run(feed, { lastTokenOnly }))) {
      await io.writeTensor(`out${outputs.length}`, data);
      outputs.push({ name, shape, dtype: Object.keys(ARRAYS).find((dtype) => data instanceof ARRAYS[dtype]) });
    }
    return { outputs };
  }

  return { run, description: {} };
}
