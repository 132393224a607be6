/** An input's values in row-major order. Integers must fit in 32 bits. */
export interface InputArray {
  data: ArrayLike<number> | ArrayLike<bigint> | ArrayLike<boolean>;
  shape: readonly number[];
}

export interface OutputArray {
  data: Float32Array | Int32Array | Uint8Array;
  shape: number[];
}

export type Inputs = Record<string, InputArray>;
export type Outputs = Record<string, OutputArray>;
export type TokenIds = ArrayLike<number> | ArrayLike<bigint>;

export interface Port {
  dtype: "float32" | "int32" | "bool";
  /** A number for each fixed axis. */
  shape: unknown[] | null;
  purpose: string;
}

export interface LoadOptions {
  /** For LiteRT.js, "wasm" (the default) or "webgpu". For TF.js, a backend to switch to. */
  accelerator?: "wasm" | "webgpu" | "webgl" | "cpu";
  /** Is given the fraction of the model that has arrived. */
  onProgress?: (fraction: number) => void;
  /** model.tflite as bytes or a URL, or the URL of model.json. By default, the file beside this module. */
  model?: string | URL | ArrayBuffer | ArrayBufferView;
  /** LiteRT.js: manifest.json, parsed or as a URL. */
  manifest?: object | string | URL;
  /** LiteRT.js: the folder of its wasm files. By default, where the bundler or the package has them. */
  wasm?: string | URL;
  /** LiteRT.js: how many threads to use, in a page that is cross-origin isolated. */
  threads?: number;
  /** LiteRT.js: these go to its loadAndCompile. */
  gpuOptions?: { precision?: "fp16" | "fp32" };
  cpuOptions?: { numThreads?: number };
  environment?: object;
  /** Of a pair: options for one part. */
  encoder?: LoadOptions;
  decoder?: LoadOptions;
}

export interface SamplingOptions {
  maxTokens?: number;
  /** These end the text, and are not yielded. */
  stopTokens?: Iterable<number | bigint>;
  /** 0, the default, is greedy. */
  temperature?: number;
  topP?: number;
  /** Gives a number from 0 up to 1. By default, Math.random. */
  random?: () => number;
  /** Once it is aborted, the loop throws its reason. */
  signal?: AbortSignal;
  /** May change the logits in place, or return others, before a token is chosen. */
  adjustLogits?: (logits: Float32Array, generated: readonly number[]) => Float32Array | undefined;
}

export interface FeedOptions {
  /** A row for each id of -1. */
  embeddings?: Float32Array | { data: Float32Array };
  signal?: AbortSignal;
}

export interface GenerateOptions extends SamplingOptions, FeedOptions {
  /** For a decoder that takes no ids: gives the embedding of one. */
  embed?: (id: number) => Float32Array | Promise<Float32Array>;
}

/** A sequence with a cache of its own. It takes one call at a time. */
export interface Session {
  /** How many tokens the cache holds. */
  readonly position: number;
  /** Appends these tokens, and gives the logits of the next one. */
  feed(ids: TokenIds, options?: FeedOptions): Promise<Float32Array>;
  generate(promptIds: TokenIds, options?: GenerateOptions): AsyncGenerator<number, void>;
  /** Keeps as much of the sequence as these ids begin with, and gives the rest of them, to be fed next. */
  keepPrefix(ids: TokenIds): Promise<number[]>;
  delete(): void;
}

/** A streaming model, whose state stays in the runtime between calls. */
export interface Stream {
  run(inputs: Inputs): Promise<Outputs>;
  delete(): void;
}

export interface Model {
  /** Where it runs. LiteRT.js falls back to wasm for a model that WebGPU cannot take. */
  readonly accelerator: string;
  readonly inputs: Record<string, Port>;
  readonly outputs: Record<string, Port>;
  readonly canGenerate: boolean;
  /** The parts of a pair. */
  readonly encoder?: Model;
  readonly decoder?: Model;
  /** The ONNX model's outputs, or those of a pair's encoder. A decoder needs only its tokens and its encoder's states. */
  run(inputs: Inputs, options?: { lastTokenOnly?: boolean }): Promise<Outputs>;
  /** Yields token ids. `inputs` are those of `start`. */
  generate(promptIds: TokenIds, options?: GenerateOptions & { inputs?: Inputs }): AsyncGenerator<number, void>;
  /**
   * A decoder's Session, or with `start<Stream>()` a streaming model's Stream. Delete it when done.
   * `inputs` are those of a pair's encoder, the encoder's states for a decoder alone, or a stream's first state.
   */
  start<Kind extends Session | Stream = Session>(inputs?: Inputs): Promise<Kind>;
  delete(): void;
}

/** `runtime` is the module @litertjs/core for the folder litertjs, and @tensorflow/tfjs for tfjs. */
export function load(runtime: object, options?: LoadOptions): Promise<Model>;
