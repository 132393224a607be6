// Chat, completion and embedding, on a model's own tokenizer, template and settings.
import { Template } from "@huggingface/jinja";
import { Tokenizer } from "@huggingface/tokenizers";
import { readJson } from "../model/files.mjs";
import { nextTask } from "../model/next_task.mjs";
import { normalized, pool } from "./pooling.mjs";
import { applyRules } from "./rules.mjs";
import { decode, streamText } from "./stream.mjs";

const SETTINGS_VERSION = 1;
const DEFAULT_MAX_TOKENS = 256;

export async function loadTextModel(load, runtime, files, options) {
  const { tokenizer: givenTokenizer, settings: givenSettings, ...modelOptions } = options ?? {};
  const [stored, settings] = await Promise.all([
    readJson(givenTokenizer ?? files.tokenizer),
    readJson(givenSettings ?? files.settings),
  ]);
  if (settings.version !== SETTINGS_VERSION) {
    throw new Error(`text.json has version ${settings.version}, and this text.mjs reads ${SETTINGS_VERSION}`);
  }
  const tokenizer = new Tokenizer(
    { ...stored, pre_tokenizer: withUnicodeWords(stored.pre_tokenizer) },
    { unk_token: stored.model.unk_token, ...settings.special_tokens },
  );
  return new TextModel(await load(runtime, modelOptions), tokenizer, settings);
}

/** The library's Whitespace takes only ASCII letters for a word's, where that of Python takes all. */
function withUnicodeWords(step) {
  if (step?.pretokenizers) return { ...step, pretokenizers: step.pretokenizers.map(withUnicodeWords) };
  if (step?.type !== "Whitespace") return step;
  const word = "\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}\\p{Join_Control}";
  return { type: "Split", pattern: { Regex: `[${word}]+|[^${word}\\s]+` }, behavior: "Removed", invert: true };
}

/** The chat as the model's template writes it, up to where the assistant's answer begins. */
export function renderChat(settings, messages, variables) {
  const defaults = { ...settings.special_tokens, tools: null, documents: null, add_generation_prompt: true };
  return new Template(settings.chat_template).render({ ...defaults, ...variables, messages });
}

class TextModel {
  #kept; // the last call's session, whose cache the next call reuses as far as the two texts agree
  #generation = 0; // counts the calls of `clear`, after which no earlier session is kept

  constructor(model, tokenizer, settings) {
    this.model = model;
    this.tokenizer = tokenizer;
    this.settings = settings;
    this.canChat = Boolean(settings.chat_template) && model.canGenerate && !model.encoder;
  }

  async *chat(messages, { variables = undefined, ...options } = {}) {
    if (!this.canChat) throw new Error("this model is no decoder with a chat template: use complete or embed");
    yield* this.#text(this.#continue(this.encodeChat(messages, variables), options), []);
  }

  async *complete(source, options = {}) {
    if (this.model.encoder) return yield* this.#text(this.#translate(source, options), []);
    const prompt = this.encode(source);
    if (!prompt.length && this.settings.bos === null) throw new RangeError("the text is empty");
    if (!prompt.length) prompt.push(this.settings.bos);
    yield* this.#text(this.#continue(prompt, options), prompt);
  }

  async embed(texts, options) {
    if (!Array.isArray(texts)) throw new TypeError('give a list of texts, as in ["a text"]');
    const { signal, ...overrides } = options ?? {};
    const how = { ...this.settings.embedding, ...overrides };
    const vectors = [];
    for (const text of texts) {
      await nextTask();
      signal?.throwIfAborted();
      const vector = await this.#embedOne(text, how, overrides.pooling !== undefined);
      vectors.push(how.normalize ? normalized(vector) : vector);
    }
    return vectors;
  }

  encode(text, addSpecialTokens = true) {
    if (typeof text !== "string") throw new TypeError(`give a string, not ${text === null ? "null" : typeof text}`);
    // As in the Python library, a character is dropped if there is no token for it, nor one for the unknown.
    return this.tokenizer.encode(text, { add_special_tokens: addSpecialTokens }).ids.filter(Number.isInteger);
  }

  encodeChat(messages, variables) {
    if (!Array.isArray(messages) || !messages.length || !messages.every((message) => message?.role)) {
      throw new TypeError('give a list of messages, as in [{ role: "user", content: "Hello" }]');
    }
    return this.encode(renderChat(this.settings, messages, variables), false);
  }

  decode(ids) {
    return decode(this.tokenizer, ids);
  }

  clear() {
    this.#kept?.delete();
    this.#kept = undefined;
    this.#generation++;
  }

  delete() {
    this.clear();
    this.model.delete();
  }

  #text(tokens, context) {
    return streamText(this.tokenizer, tokens, context, this.settings.clean_up_spaces);
  }

  /** The tokens after a prompt. Calls that overlap each get a session of their own. */
  async *#continue(prompt, options) {
    const [kept, generation] = [this.#kept, this.#generation];
    this.#kept = undefined;
    const session = kept ?? (await this.model.start());
    try {
      yield* this.#generate(session, prompt, this.settings.rules, options);
    } finally {
      if (this.#kept || generation !== this.#generation) session.delete();
      else this.#kept = session;
    }
  }

  /** The tokens that a pair's decoder writes for a text, or for the encoder's inputs. */
  async *#translate(source, { inputs = undefined, language = undefined, ...options }) {
    const { settings } = this;
    // Beside the encoder's inputs, a text is the beginning of the decoder's.
    const own = inputs && source ? this.encode(source, false) : [];
    if (!own.length && settings.start === null) {
      throw new Error(
        "the decoder's first token is not known. Convert again, with generation_config.json in the folder",
      );
    }
    const forced = own.length ? [] : this.#forcedTokens(language);
    const feed = inputs ?? (typeof source === "string" ? tokenInputs(this.model.inputs, this.encode(source)) : source);
    const session = await this.model.start(feed);
    try {
      yield* this.#generate(session, own.length ? own : [settings.start], { ...settings.rules, forced }, options);
    } finally {
      session.delete();
    }
  }

  #forcedTokens(language) {
    const { forced } = this.settings.rules;
    if (language === undefined) return forced;
    const id = this.tokenizer.token_to_id(`<|${language}|>`);
    if (!forced.some((choices) => choices.includes(id))) {
      throw new RangeError(`this model cannot be set to the language ${language}. Give a code, as "en"`);
    }
    return forced.map((choices) => (choices.includes(id) ? [id] : choices));
  }

  async *#generate(session, prompt, rules, options) {
    const { maxTokens = DEFAULT_MAX_TOKENS, stopTokens = [], adjustLogits, onToken, ...rest } = options;
    if (!session.generate) throw new Error("this model is not a decoder: use embed");
    const tokens = session.generate(await session.keepPrefix(prompt), {
      ...rest,
      maxTokens: maxTokens + rules.forced.length,
      stopTokens: [...rules.stop, ...stopTokens],
      adjustLogits(logits, generated) {
        const allowed = applyRules(logits, rules, prompt, generated);
        return adjustLogits?.(allowed, generated) ?? allowed;
      },
    });
    for await (const id of tokens) {
      onToken?.(id);
      yield id;
    }
  }

  async #embedOne(text, how, poolsItself) {
    const { outputs: ports, inputs } = this.model;
    const isPooled = !poolsItself && Object.hasOwn(ports, "sentence_embedding");
    const hasVectors = (name) => ports[name].shape?.length === 3 && !/logits/.test(name);
    const name = isPooled ? "sentence_embedding" : Object.keys(ports).find(hasVectors);
    if (!name) throw new Error(`the model gives no vectors for its tokens, only ${Object.keys(ports).slice(0, 3)}`);
    if (!isPooled && !poolsItself && how.further_modules.length) {
      throw new Error(
        `the model's ${how.further_modules} module is not in its graph. Export it with the output sentence_embedding`,
      );
    }
    if (typeof text !== "string") throw new TypeError("each text must be a string");
    const prepared = (part) => (how.lowercase ? part.toLowerCase() : part).trim();
    const ids = this.#truncated(prepared(how.prefix + text), how.max_length);
    const { data, shape } = (await this.model.run(tokenInputs(inputs, ids)))[name];
    if (isPooled) return data;
    const first = how.prefix && !how.pools_prefix ? this.encode(prepared(how.prefix)).length - 1 : 0;
    return pool(data, shape[2], [how.pooling].flat(), first);
  }

  /** At most `longest` ids of a text. The special tokens around it stay. */
  #truncated(text, longest) {
    const ids = this.encode(text);
    if (ids.length <= (longest ?? Infinity)) return ids;
    const body = this.encode(text, false);
    const start = ids.findIndex((_, offset) => body.every((id, at) => ids[offset + at] === id));
    const end = ids.slice(start + body.length);
    return [...ids.slice(0, longest - end.length), ...end];
  }
}

/** An encoder's inputs for one text, by Hugging Face's names. */
function tokenInputs(ports, ids) {
  const rowFor = (name) => {
    if (/mask/.test(name)) return ids.map(() => 1);
    if (/position/.test(name)) return ids.map((_, at) => at);
    return /type|segment/.test(name) ? ids.map(() => 0) : ids;
  };
  const names = Object.keys(ports);
  const ofIds = names.filter((name) => rowFor(name) === ids);
  if (ofIds.length !== 1 || ports[ofIds[0]].dtype === "float32") {
    throw new TypeError(`this model takes ${names.join(", ")}, and not a text. Give those, each as { data, shape }`);
  }
  return Object.fromEntries(
    names.map((name) => [name, { data: Int32Array.from(rowFor(name)), shape: [1, ids.length] }]),
  );
}
