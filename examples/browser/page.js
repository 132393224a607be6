// ?model=URL is the output folder, ?runtime= is litertjs or tfjs, and ?backend= is wasm, webgpu or webgl.
import { RUNTIMES } from "./runtimes.js";

const settings = new URLSearchParams(location.search);
const folder = new URL(`${settings.get("model") ?? "../../build/web"}/`, location.href);
/** @type {(id: string) => any} */
const byId = (id) => document.getElementById(id);
const [prompt, send, stop, clear, progress, output] = ["prompt", "generate", "stop", "clear", "progress", "output"].map(
  byId,
);
let messages = [];

const say = (textContent, className = "") => Object.assign(byId("status"), { textContent, className });
const explain = (error) => say(`Error: ${error.message ?? error}`, "error");
const paragraph = (className, textContent) =>
  output.appendChild(Object.assign(document.createElement("p"), { className, textContent }));

async function findRuntime() {
  // The folder's text.mjs is run as a script, so a link must not be able to name another site's.
  if (folder.origin !== location.origin) throw new Error("?model= must be a folder of this site");
  const keys = Object.keys(RUNTIMES).filter((key) => key === (settings.get("runtime") ?? key));
  if (!keys.length) throw new Error(`?runtime= takes ${Object.keys(RUNTIMES).join(" or ")}`);
  for (const key of keys) {
    if ((await fetch(new URL(`${key}/text.mjs`, folder), { method: "HEAD" })).ok) return key;
  }
  throw new Error(`${folder} has no text.mjs: convert a model's folder there with --to ${keys[0]}, or set ?model=`);
}

async function load() {
  const key = await findRuntime();
  const { loadText } = await import(new URL(`${key}/text.mjs`, folder).href);
  const onProgress = (fraction) => {
    progress.value = fraction;
    say(fraction < 1 ? `Loading the model: ${Math.floor(100 * fraction)}%` : "Preparing the model…");
  };
  const model = await loadText(await RUNTIMES[key].open(), {
    accelerator: settings.get("backend") ?? "wasm",
    onProgress,
  });
  return { model, place: `${RUNTIMES[key].name} on ${model.model.accelerator}` };
}

async function generate(model, place, signal) {
  const question = { role: "user", content: prompt.value };
  if (model.canChat) paragraph("user", question.content);
  else output.replaceChildren();
  const isContinued = !model.canChat && !model.model.encoder;
  const answer = paragraph(model.canChat ? "assistant" : "", isContinued ? question.content : "");
  const ids = [];
  let first;
  output.dataset.tokens = "[]";
  const onToken = (id) => {
    ids.push(id);
    first ??= performance.now(); // the prompt is not a decoding step
    output.dataset.tokens = JSON.stringify(ids);
    const rate =
      ids.length > 1 ? `, ${((1000 * (ids.length - 1)) / (performance.now() - first)).toFixed(1)} tokens/s` : "";
    say(`${ids.length} tokens${rate}, in ${place}`);
  };
  const options = { maxTokens: byId("count").valueAsNumber, signal, onToken };
  say("Reading the prompt…");
  try {
    const pieces = model.canChat
      ? model.chat([...messages, question], options)
      : model.complete(question.content, options);
    for await (const piece of pieces) answer.textContent += piece;
    if (!ids.length) say("The model ended the text at once");
  } catch (error) {
    if (!signal.aborted) throw error;
    say("Stopped");
  }
  if (!model.canChat) return;
  messages.push(question, { role: "assistant", content: answer.textContent });
  prompt.value = "";
}

function setBusy(isBusy) {
  send.disabled = clear.disabled = isBusy;
  stop.disabled = !isBusy;
}

function start({ model, place }) {
  say(`Ready: ${place}`);
  setBusy(false);
  if (model.canChat) [prompt.value, send.textContent] = ["What is the capital of France?", "Send"];
  byId("form").onsubmit = (event) => {
    event.preventDefault();
    const controller = new AbortController();
    stop.onclick = () => controller.abort();
    setBusy(true);
    generate(model, place, controller.signal)
      .catch(explain)
      .finally(() => setBusy(false));
  };
  clear.onclick = () => {
    model.clear();
    messages = [];
    output.replaceChildren();
    say(`Ready: ${place}`);
  };
}

load().then(start, (error) => {
  progress.hidden = true;
  explain(error);
});
