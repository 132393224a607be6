// An encoder and its decoder as one model.
import { generateOnce } from "./session.mjs";

/** `options.encoder` and `options.decoder` are for one part each. `files.encoderShare` is its part of the download. */
export async function loadPair(loadPart, runtime, files, options) {
  const { encoder: encoderOptions, decoder: decoderOptions, onProgress, ...shared } = options ?? {};
  const between = (start, end) => onProgress && ((done) => onProgress(done < 1 ? start + done * (end - start) : end));
  const first = { ...shared, onProgress: between(0, files.encoderShare), ...encoderOptions };
  const second = { ...shared, onProgress: between(files.encoderShare, 1), ...decoderOptions };
  const encoder = await loadPart(runtime, files.encoder, first);
  try {
    return new Pair(encoder, await loadPart(runtime, files.decoder, second));
  } catch (error) {
    encoder.delete();
    throw error;
  }
}

class Pair {
  constructor(encoder, decoder) {
    this.encoder = encoder;
    this.decoder = decoder;
    this.accelerator = decoder.accelerator;
    this.inputs = encoder.inputs;
    this.outputs = encoder.outputs;
    this.canGenerate = decoder.canGenerate;
  }

  /** The encoder's outputs. A mask that is left out shows every token. */
  run(inputs) {
    const ids = Object.values(inputs).find((array) => array?.shape?.length === 2);
    const masks = Object.keys(this.inputs).filter((name) => ids && /mask/.test(name));
    const ones = masks.map((name) => [name, { data: new Int32Array(ids.data.length).fill(1), shape: ids.shape }]);
    return this.encoder.run({ ...Object.fromEntries(ones), ...inputs });
  }

  generate(promptIds, options) {
    return generateOnce(this, promptIds, options);
  }

  /** A session of the decoder. `inputs` are the encoder's, or else the decoder's, if the encoder has been run. */
  async start(inputs = {}) {
    const named = (purpose) => Object.keys(this.decoder.inputs).find((n) => this.decoder.inputs[n].purpose === purpose);
    const [statesName = "", maskName] = [named("encoder_states"), named("encoder_mask")];
    if (Object.hasOwn(inputs, statesName)) return this.decoder.start(inputs);
    const states = Object.values(await this.run(inputs)).find(({ shape }) => shape.length === 3);
    const fitsStates = ([name, { shape }]) => /mask/.test(name) && String(shape) === String(states.shape.slice(0, 2));
    const mask = Object.entries(inputs).find(fitsStates)?.[1];
    return this.decoder.start({ [statesName]: states, ...(maskName && mask && { [maskName]: mask }) });
  }

  delete() {
    this.encoder.delete();
    this.decoder.delete();
  }
}
