// Arrays as callers give and get them: { data, shape }.

export const count = (shape) => shape.reduce((product, size) => product * size, 1);

export const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));

/** A caller's inputs in the types that the runtimes take: float32, or int32 for integers and booleans. */
export function readInputs(ports, inputs) {
  return mapValues(inputs, (array, name) => {
    if (!Object.hasOwn(ports, name)) {
      throw new Error(`the model has no input ${name}. It has: ${Object.keys(ports).join(", ")}`);
    }
    if (!array?.shape || array.data?.length !== count(array.shape)) {
      throw new TypeError(`${name} must be { data, shape }, with as many values in data as the shape has places`);
    }
    const Type = ports[name].dtype === "float32" ? Float32Array : Int32Array;
    const data = array.data instanceof Type ? array.data : new Type(Array.from(array.data, Number));
    const isConverted = Type === Int32Array && data !== array.data;
    if (isConverted && data.some((value, index) => value !== Number(array.data[index]))) {
      throw new RangeError(`${name} holds a value that is not a 32-bit integer`);
    }
    const { limit } = ports[name];
    if (limit && data.some((id) => id >= limit || id < -limit)) {
      throw new RangeError(`${name} holds an id past its table of ${limit}. Use the model's own tokenizer`);
    }
    return { data, shape: [...array.shape] };
  });
}

/** The array, padded or cut at the end of each axis. */
export function fit(array, shape, padding = 0) {
  const last = shape.findLastIndex((size, axis) => size !== array.shape[axis]);
  if (last < 0) return array;
  const data = new array.data.constructor(count(shape)).fill(padding);
  const inner = count(shape.slice(last + 1));
  function copy(axis, from, to) {
    const [source, target] = [from * array.shape[axis], to * shape[axis]];
    const shared = Math.min(array.shape[axis], shape[axis]);
    if (axis === last) data.set(array.data.subarray(source * inner, (source + shared) * inner), target * inner);
    else for (let index = 0; index < shared; index++) copy(axis + 1, source + index, target + index);
  }
  copy(0, 0, 0);
  return { data, shape };
}

/** The entries from `start` up to `end` along an axis. An axis of -1 means that the array has none such. */
export function sliceAlong(array, axis, start, end) {
  if (axis < 0) return array;
  const shape = array.shape.map((size, at) => (at === axis ? end - start : size));
  const inner = count(shape.slice(axis + 1));
  const [data, block] = [new array.data.constructor(count(shape)), (end - start) * inner];
  for (let outer = 0; outer * block < data.length; outer++) {
    const first = (outer * array.shape[axis] + start) * inner;
    data.set(array.data.subarray(first, first + block), outer * block);
  }
  return { data, shape };
}

/** The arrays, concatenated along an axis. With an axis of -1, the last of them. */
export function joinAlong(arrays, axis) {
  if (axis < 0 || arrays.length === 1) return arrays.at(-1);
  const length = arrays.reduce((sum, array) => sum + array.shape[axis], 0);
  const shape = arrays[0].shape.map((size, at) => (at === axis ? length : size));
  const [data, inner] = [new arrays[0].data.constructor(count(shape)), count(shape.slice(axis + 1))];
  let start = 0;
  for (const array of arrays) {
    const block = array.shape[axis] * inner;
    for (let outer = 0; outer * block < array.data.length; outer++) {
      data.set(array.data.subarray(outer * block, (outer + 1) * block), (outer * length + start) * inner);
    }
    start += array.shape[axis];
  }
  return { data, shape };
}
