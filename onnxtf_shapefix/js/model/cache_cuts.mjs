// Makes attention read only the filled part of the cache. WebGPU would refuse such a file, so it is changed on loading.

// The numbers of these fields in the .tflite schema.
const [MODEL_SUBGRAPHS, SUBGRAPH_OPERATORS, OPERATOR_INPUTS] = [2, 3, 1];

/** Gives each operator that the manifest lists its other last operand, in place. */
export function cutCaches(bytes, cuts) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  const follow = (at) => at + view.getUint32(at, true);
  const vector = (table, field) => {
    const fields = table - view.getInt32(table, true);
    return follow(table + view.getUint16(fields + 4 + 2 * field, true));
  };
  const item = (table, field, index) => follow(vector(table, field) + 4 + 4 * index);
  for (const { subgraph, operator, whole, filled } of cuts) {
    const inputs = vector(
      item(item(follow(0), MODEL_SUBGRAPHS, subgraph), SUBGRAPH_OPERATORS, operator),
      OPERATOR_INPUTS,
    );
    const last = inputs + 4 * view.getUint32(inputs, true);
    if (view.getInt32(last, true) !== whole) throw new RangeError("the operand is not the manifest's");
    view.setInt32(last, filled, true);
  }
}
