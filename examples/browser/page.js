import { Tokenizer } from "../../node_modules/@huggingface/tokenizers/dist/tokenizers.mjs";
import { Decoder } from "./decoder.js";

const settings = new URLSearchParams(location.search);
const folder = settings.get("model") ?? "../../build/web";
const backend = settings.get("backend") ?? "wasm";
const [form, prompt, count, button, progress, status, output] = [
  "form", "prompt", "count", "generate", "progress", "status", "output",
].map((id) => document.getElementById(id));

async function load() {
  tf.wasm.setWasmPaths(new URL("../../node_modules/@tensorflow/tfjs-backend-wasm/dist/", import.meta.url).href);
  if (!(await tf.setBackend(backend))) throw new Error(`this browser has no ${backend} backend`);
  const reply = await fetch(`${folder}/tokenizer.json`);
  if (!reply.ok) throw new Error(`there is no ${folder}/tokenizer.json; see docs/browser.md`);
  const tokenizer = new Tokenizer(await reply.json(), {});
  const model = await tf.loadGraphModel(`${folder}/tfjs/model.json`, { onProgress: (share) => (progress.value = share) });
  return { tokenizer, decoder: new Decoder(model) };
}

async function generate({ tokenizer, decoder }) {
  const ids = tokenizer.encode(prompt.value).ids;
  const made = [];
  let first;
  output.dataset.tokens = "[]";
  for await (const id of decoder.generate(ids, count.valueAsNumber)) {
    made.push(id);
    first ??= performance.now(); // the prompt is not a decoding step
    const rate = made.length > 1 ? `, ${((made.length - 1) / ((performance.now() - first) / 1000)).toFixed(1)} tokens/s` : "";
    output.textContent = tokenizer.decode([...ids, ...made]);
    output.dataset.tokens = JSON.stringify(made);
    status.textContent = `${made.length} tokens${rate} on ${backend}`;
    await new Promise((resolve) => setTimeout(resolve)); // let the page paint
  }
}

const show = (error) => {
  const tooLong = /size.*must match|match the old/i.test(error.message);
  status.textContent = `Error: ${tooLong ? "the text is longer than this model allows" : error.message}`;
};

load().then((loaded) => {
  status.textContent = `Ready on ${backend}`;
  button.disabled = false;
  form.onsubmit = (event) => {
    event.preventDefault();
    button.disabled = true;
    generate(loaded).catch(show).finally(() => (button.disabled = false));
  };
}, show);
