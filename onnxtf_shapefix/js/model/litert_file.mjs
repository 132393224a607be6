// Calls the signatures of a loaded file, and moves arrays in and out of LiteRT's tensors.
import { count, fit } from "./arrays.mjs";
import { evaluate } from "./sizes.mjs";

// A GPU may carry the check value in float16, which holds every integer up to this.
const LARGEST_CHECK_VALUE = 1000;

export function deleteAll(...groups) {
  for (const group of groups) for (const tensor of Object.values(group)) tensor.delete();
}

export const arrayOf = async (tensor) => ({ data: await tensor.data(), shape: [...tensor.type.layout.dimensions] });

export class LitertFile {
  #calls = 0;
  // The caches of the last text. wasm's allocator could not fit the next one's into the gaps that they would leave.
  #spare = {};
  /** @type {Promise<unknown>} */
  #lastCall = Promise.resolve();

  constructor(litert, compiled, manifest) {
    this.litert = litert;
    this.compiled = compiled;
    this.manifest = manifest;
  }

  /** What a signature takes, besides the check value. */
  inputsOf(key) {
    return this.compiled.signatures[key].getInputDetails().filter(({ name }) => name !== this.manifest.check?.input);
  }

  /** A tensor of the feed's array for this input, padded to its shape. */
  upload(feed, { name, shape }) {
    if (!feed[name]) throw new Error(`the input ${name} is missing`);
    return new this.litert.Tensor(fit(feed[name], [...shape], this.manifest.inputs[name]?.padding).data, shape);
  }

  /** As `upload`, for a tensor that many calls read: it is sent to the GPU once. */
  uploadToKeep(feed, details) {
    const [tensor, places] = [this.upload(feed, details), details.supportedBufferTypes];
    return places.has(tensor.bufferType) ? tensor : tensor.moveTo([...places][0]);
  }

  /** Copies the first `length` entries along an axis of `source` into `target`, from `position` on, in place. */
  async writeEntries(target, source, axis, position, length) {
    const [shape, sourceShape] = [target, source].map((tensor) => [...tensor.type.layout.dimensions]);
    const entry = Float32Array.BYTES_PER_ELEMENT * count(shape.slice(axis + 1));
    const size = length * entry;
    const blocks = Array.from({ length: count(shape.slice(0, axis)) }, (_, outer) => ({
      from: outer * sourceShape[axis] * entry,
      to: (outer * shape[axis] + position) * entry,
    }));
    const device = target.accelerator === "webgpu" && target.environment.webGpuDevice;
    if (device && source.accelerator === "webgpu") {
      const [commands, read, written] = [device.createCommandEncoder(), source.toGpuBuffer(), target.toGpuBuffer()];
      for (const { from, to } of blocks) commands.copyBufferToBuffer(read, from, written, to, size);
      device.queue.submit([commands.finish()]);
      return;
    }
    const bytes = new Uint8Array((await source.data()).buffer);
    if (device) {
      for (const { from, to } of blocks) device.queue.writeBuffer(target.toGpuBuffer(), to, bytes, from, size);
      return;
    }
    this.#editInWasm(target, (cache) => {
      for (const { from, to } of blocks) cache.set(bytes.subarray(from, from + size), to);
    });
  }

  /** Lets `edit` change the bytes of a float32 tensor in wasm's memory. */
  #editInWasm(tensor, edit) {
    const wasm = this.litert.getGlobalLiteRt().liteRtWasm;
    const address = tensor.liteRtTensorBuffer.lock(wasm.LiteRtTensorBufferLockMode.READ_WRITE);
    const size = Float32Array.BYTES_PER_ELEMENT * count([...tensor.type.layout.dimensions]);
    edit(wasm.HEAPU8.subarray(address, address + size));
    tensor.liteRtTensorBuffer.unlock();
  }

  /** A float32 input of zeros, which many calls read. */
  zeros(details) {
    const [spare, shape] = [this.#spare[details.name], [...details.shape]];
    if (!spare) return this.uploadToKeep({ [details.name]: { data: new Float32Array(count(shape)), shape } }, details);
    delete this.#spare[details.name];
    this.#editInWasm(spare, (bytes) => bytes.fill(0));
    return spare;
  }

  /** Takes over an input that is no longer needed, for `zeros` to give out again. */
  recycle(name, tensor) {
    if (this.#spare[name] || this.compiled.deleted || tensor.accelerator !== "wasm") tensor.delete();
    else this.#spare[name] = tensor;
  }

  delete() {
    deleteAll(this.#spare);
    this.compiled.delete();
  }

  /** An output's array, without what padding added. */
  cutBack(whole, name, sizes) {
    const port = this.manifest.outputs[name];
    const wanted = whole.shape.map((size, axis) => evaluate(port.shape?.[axis] ?? size, sizes));
    const { data, shape } = fit(whole, wanted);
    return { data: port.dtype === "bool" ? Uint8Array.from(data) : data, shape };
  }

  /**
   * Calls a signature on the `held` tensors and the feed's arrays, and gives what `use` makes of its outputs.
   * Those that `use` leaves in the object are deleted.
   */
  async call(key, held, feed, use) {
    const { check } = this.manifest;
    const value = 1 + (this.#calls++ % LARGEST_CHECK_VALUE);
    const own = {};
    let outputs = {};
    try {
      for (const details of this.inputsOf(key)) {
        if (!held[details.name]) own[details.name] = this.upload(feed, details);
      }
      if (check) own[check.input] = new this.litert.Tensor(Float32Array.of(value), [1]);
      // A call on the GPU is suspended while it waits, and the signatures share their working memory.
      const running = this.#lastCall.then(() => this.compiled.run(key, { ...held, ...own }));
      this.#lastCall = running.catch(() => {});
      outputs = await running;
      // LiteRT.js only logs a call that fails, and gives whatever its output buffers held.
      if (check && (await outputs[check.output].data())[0] !== value) {
        throw new Error(
          "a call failed: an index that the model computes from its inputs is out of range, " +
            "or LiteRT.js has used up its 2 GiB of memory",
        );
      }
      return await use(outputs);
    } finally {
      deleteAll(own, outputs);
    }
  }
}
