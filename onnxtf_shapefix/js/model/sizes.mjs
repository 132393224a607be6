// The sizes in a manifest, and which signature takes which.

const OPERATORS = {
  "+": (a, b) => a + b,
  "*": (a, b) => a * b,
  div: (a, b) => Math.floor(a / b),
  min: (a, b) => Math.min(a, b),
  broadcast: (a, b) => Math.max(a, b),
};
// Fewer tokens than this are read sooner by single steps.
const LEAST_WORTH_A_CHUNK = 4;

export function evaluate(size, sizes) {
  if (!Array.isArray(size)) return typeof size === "string" ? sizes[size] : size;
  const [operator, ...operands] = size;
  return operands.map((operand) => evaluate(operand, sizes)).reduce(OPERATORS[operator]);
}

/** The dims of these inputs, which must agree on them and meet the model's requirements. */
export function readSizes(manifest, feed) {
  const sizes = manifest.decoder ? Object.fromEntries([["past", 0]]) : {};
  for (const [name, { shape }] of Object.entries(feed)) {
    for (const [axis, dim] of manifest.inputs[name].shape.entries()) {
      if (typeof dim === "string") sizes[dim] = shape[axis];
    }
  }
  const given = () => JSON.stringify(sizes);
  for (const [name, { shape }] of Object.entries(feed)) {
    const wanted = manifest.inputs[name].shape;
    if (String(wanted.map((dim) => evaluate(dim, sizes))) !== String(shape)) {
      throw new RangeError(`${name} has the shape [${shape}], which is not ${JSON.stringify(wanted)} with ${given()}`);
    }
  }
  for (const { excess, equality, text } of manifest.requires) {
    const value = evaluate(excess, sizes);
    if (value < 0 || (equality && value))
      throw new RangeError(`the model requires that ${text}, and was given ${given()}`);
  }
  return sizes;
}

/** Whether all values along the last axis are in this range, at some place. Minus infinity counts as the lowest float. */
function hidesARow({ data, shape }, [low, high]) {
  const width = shape.at(-1) ?? 1;
  const hides = (value) => value <= high && (value >= low || value === -Infinity);
  for (let start = 0; start < data.length; start += width) {
    if (data.slice(start, start + width).every(hides)) return true;
  }
  return false;
}

/** The key of the first signature that takes these inputs, as they are or padded. */
export function chooseSignature({ signatures, padded, inputs }, feed, sizes) {
  const takes = ([dim, size]) => sizes[dim] === size || (sizes[dim] < size && padded.includes(dim));
  const key = Object.keys(signatures).find((key) => Object.entries(signatures[key]).every(takes));
  const all = () => JSON.stringify(Object.values(signatures));
  if (!key) {
    throw new RangeError(
      `no signature takes ${JSON.stringify(sizes)}: they have ${all()}, ` +
        `and ${padded.join(", ") || "no dim"} may be padded. Convert again with --static-lengths`,
    );
  }
  const rulesOutPadding = ([name, tensor]) => {
    const { usual = null, hiding = null } = inputs[name];
    if (usual !== null && tensor.data.some((value) => value !== usual)) return true;
    return hiding !== null && hidesARow(tensor, hiding);
  };
  const isExact = Object.entries(signatures[key]).every(([dim, size]) => sizes[dim] === size);
  if (!isExact && Object.entries(feed).some(rulesOutPadding)) {
    throw new RangeError(
      `this model takes a padded text only at the sizes ${all()}. Give each text alone, without padding`,
    );
  }
  return key;
}

/** The longest chunk that `count` tokens fill more than half, or else the shortest; 0 if single steps are faster. */
export function chooseChunk(count, room, chunks, mayPad = true) {
  const fitting = chunks.filter((chunk) => chunk <= (mayPad ? room : Math.min(room, count)));
  const shortest = Math.min(...fitting);
  if (!fitting.length || count < Math.min(LEAST_WORTH_A_CHUNK, shortest)) return 0;
  return Math.max(shortest, ...fitting.filter((chunk) => chunk < 2 * count));
}
