// Answers validation's requests with a TF.js graph model that has no model.mjs, under Node or in a page.
// `io` reads and writes the files that the model and the tensors are in.
export async function openGraph(tf, io) {
  const json = JSON.parse(new TextDecoder().decode(await io.readModel("model.json")));
  const readWeights = async (manifest) => {
    const shards = [];
    for (const name of manifest.flatMap((group) => group.paths)) shards.push(await io.readModel(name));
    return [manifest.flatMap((group) => group.weights), shards];
  };
  const model = await tf.loadGraphModel({ load: () => tf.io.getModelArtifactsForJSON(json, readWeights) });
  const names = json.signature?.outputs ? Object.keys(json.signature.outputs) : model.outputNodes;
  const arrays = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

  async function run({ inputs }) {
    const feed = {};
    let results = [];
    try {
      for (const [index, { name, dtype, shape }] of inputs.entries()) {
        feed[name] = tf.tensor(new arrays[dtype](await io.readTensor(`in${index}`)), shape, dtype);
      }
      results = [await model.executeAsync(feed, names)].flat();
      const outputs = [];
      for (const [index, tensor] of results.entries()) {
        await io.writeTensor(`out${index}`, new arrays[tensor.dtype](await tensor.data()));
        outputs.push({ name: names[index], dtype: tensor.dtype, shape: tensor.shape });
      }
      return { outputs };
    } finally {
      tf.dispose([feed, results]);
    }
  }

  const inputs = model.inputs.map((input, index) => ({ ...input, name: model.inputNodes[index] }));
  return { run, description: { inputs, outputs: names.map((name) => ({ name })) } };
}
