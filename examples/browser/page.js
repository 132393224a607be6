// ?model=URL is the output folder, ?runtime= is litertjs or tfjs, and ?backend= is wasm, webgpu or webgl.
import { openText } from "./text.js";

const RUNTIMES = {
  litertjs: { marker: "litertjs/manifest.json", module: "./with_litert.js" },
  tfjs: { marker: "tfjs/model.json", module: "./with_tfjs.js" },
};
const settings = new URLSearchParams(location.search);
const folder = new URL(`${settings.get("model") ?? "../../build/web"}/`, location.href);
const [form, prompt, count, button, stop, clear, progress, status, output] = [
  "form",
  "prompt",
  "count",
  "generate",
  "stop",
  "clear",
  "progress",
  "status",
  "output",
].map((id) => document.getElementById(id));
let messages = [];

const say = (textContent, className = "") => Object.assign(status, { textContent, className });
const explain = (error) => say(`Error: ${error.message ?? error}`, "error");
const paragraph = (className, textContent) =>
  output.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
const nextFrame = () => new Promise((resolve) => setTimeout(resolve));

async function findRuntime() {
  // The folder's model.mjs is run as a script, so a link must not be able to name another site's.
  if (folder.origin !== location.origin) throw new Error("?model= must be a folder of this site");
  const names = Object.keys(RUNTIMES).filter((name) => name === (settings.get("runtime") ?? name));
  if (!names.length) throw new Error(`?runtime= takes ${Object.keys(RUNTIMES).join(" or ")}`);
  for (const name of names) {
    if ((await fetch(new URL(RUNTIMES[name].marker, folder), { method: "HEAD" })).ok)
      return import(RUNTIMES[name].module);
  }
  throw new Error(`there is no model in ${folder}: convert one into that folder with --to ${names[0]}, or set ?model=`);
}

async function load() {
  const [runtime, text] = [await findRuntime(), await openText(folder)];
  const decoder = await runtime.open(folder, settings.get("backend") ?? "wasm", (share) => {
    progress.value = share;
    say(share < 1 ? `Loading the model: ${Math.floor(100 * share)}%` : "Preparing the model…");
  });
  return { text, decoder };
}

async function generate({ text, decoder }) {
  const question = { role: "user", content: prompt.value };
  const [ids, made] = [text.encode([...messages, question]), []];
  if (text.isChat) paragraph("user", question.content);
  else output.replaceChildren();
  const answer = paragraph(text.isChat ? "assistant" : "", "…");
  output.dataset.tokens = "[]";
  say(`Reading ${ids.length} tokens…`);
  await nextFrame();
  let first;
  for await (const id of decoder.generate(ids, count.valueAsNumber)) {
    if (id === text.endToken) break;
    made.push(id);
    first ??= performance.now(); // the prompt is not a decoding step
    const rate =
      made.length > 1 ? `, ${((made.length - 1) / ((performance.now() - first) / 1000)).toFixed(1)} tokens/s` : "";
    answer.textContent = text.decode(text.isChat ? made : [...ids, ...made]);
    output.dataset.tokens = JSON.stringify(made);
    say(`${made.length} tokens${rate}, in ${decoder.name}`);
    await nextFrame();
    if (stop.disabled) break;
  }
  if (!made.length) say("The model ended the text at once");
  if (!text.isChat) return;
  messages.push(question, { role: "assistant", content: text.decode(made) });
  prompt.value = "";
}

function setBusy(isBusy) {
  button.disabled = clear.disabled = isBusy;
  stop.disabled = !isBusy;
}

load().then(
  (loaded) => {
    say(`Ready: ${loaded.decoder.name}`);
    setBusy(false);
    if (loaded.text.isChat) [prompt.value, button.textContent] = ["What is the capital of France?", "Send"];
    form.onsubmit = (event) => {
      event.preventDefault();
      setBusy(true);
      generate(loaded)
        .catch(explain)
        .finally(() => setBusy(false));
    };
    stop.onclick = () => (stop.disabled = true);
    clear.onclick = () => {
      loaded.decoder.clear();
      messages = [];
      output.replaceChildren();
      say(`Ready: ${loaded.decoder.name}`);
    };
  },
  (error) => {
    progress.hidden = true;
    explain(error);
  },
);
