// Answers validation's requests with a model that a folder's own model.mjs has loaded, under Node or in a page.
// `io` reads and writes the files that the tensors are in.
const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

export function openSession(model, io) {
  /** `table` names the input whose rows stand for the tokens, modulo their number. */
  async function generate({ prompt, count, table }, feed) {
    const { [table]: rows, ...inputs } = feed;
    const rowAt = (index) => rows.data.subarray(index * rows.shape[1], (index + 1) * rows.shape[1]);
    const embed = rows && ((id) => rowAt(id % rows.shape[0]));
    const tokens = [];
    for await (const id of model.generate(prompt, { inputs, embed, maxTokens: count })) tokens.push(id);
    return { tokens };
  }

  async function run(request) {
    const feed = {};
    for (const [index, { name, dtype, shape }] of request.inputs.entries()) {
      feed[name] = { data: new ARRAYS[dtype](await io.readTensor(`in${index}`)), shape };
    }
    if (request.prompt) return generate(request, feed);
    const results = await model.run(feed, { lastTokenOnly: request.lastTokenOnly });
    const outputs = [];
    for (const [name, { data, shape }] of Object.entries(results)) {
      await io.writeTensor(`out${outputs.length}`, data);
      outputs.push({ name, shape, dtype: Object.keys(ARRAYS).find((dtype) => data instanceof ARRAYS[dtype]) });
    }
    return { outputs };
  }

  const described = (ports) => Object.entries(ports ?? {}).map(([name, { dtype, shape }]) => ({ name, dtype, shape }));
  return { run, description: { inputs: described(model.inputs), outputs: described(model.outputs) } };
}
