import type { Inputs, LoadOptions, Model, SamplingOptions, TokenIds } from "./model.mjs";

export interface Message {
  role: "system" | "user" | "assistant" | "tool" | (string & {});
  content: string | readonly object[];
  [further: string]: unknown;
}

export interface TextLoadOptions extends LoadOptions {
  /** tokenizer.json and text.json, parsed or as URLs. By default, the files beside this module. */
  tokenizer?: object | string | URL;
  settings?: object | string | URL;
}

/** `maxTokens` is 256 by default, and `stopTokens` add to the model's own. */
export interface TextOptions extends SamplingOptions {
  /** Is given each id that is generated. */
  onToken?: (id: number) => void;
}

export interface ChatOptions extends TextOptions {
  /** Further variables for the chat template, such as `tools` or `enable_thinking`. */
  variables?: Record<string, unknown>;
}

export interface CompleteOptions extends TextOptions {
  /** For a model that would detect it, as Whisper does: "en", "de"... */
  language?: string;
  /** The inputs of a pair's encoder. A text beside them replaces the decoder's first tokens. */
  inputs?: Inputs;
}

export type Pooling = "mean" | "cls" | "max" | "lasttoken" | "weightedmean" | "mean_sqrt_len_tokens";

/** Each replaces the model's own setting. */
export interface EmbedOptions {
  pooling?: Pooling | readonly Pooling[];
  normalize?: boolean;
  /** Goes before each text, as in "query: ". */
  prefix?: string;
  signal?: AbortSignal;
}

export interface TextModel {
  readonly model: Model;
  readonly canChat: boolean;
  /** Yields the assistant's answer in pieces. The cache is reused as far as the chat is the same as last time. */
  chat(messages: readonly Message[], options?: ChatOptions): AsyncGenerator<string, void>;
  /** Yields what follows the text. For a pair, the text goes to the encoder, or else these are its inputs. */
  complete(source: string | Inputs, options?: CompleteOptions): AsyncGenerator<string, void>;
  /** One vector for each text. */
  embed(texts: readonly string[], options?: EmbedOptions): Promise<Float32Array[]>;
  encode(text: string, addSpecialTokens?: boolean): number[];
  /** The prompt that `chat` gives the model. */
  encodeChat(messages: readonly Message[], variables?: Record<string, unknown>): number[];
  decode(ids: TokenIds): string;
  /** Frees the cache. */
  clear(): void;
  delete(): void;
}

/** `runtime` is the module @litertjs/core for the folder litertjs, and @tensorflow/tfjs for tfjs. */
export function loadText(runtime: object, options?: TextLoadOptions): Promise<TextModel>;
