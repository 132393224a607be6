import * as litert from "@litertjs/core";
import * as tf from "@tensorflow/tfjs";
import { greet } from "./greet";
import { loadText } from "./web/litertjs/text.mjs";
import { loadText as loadForTfjs } from "./web/tfjs/text.mjs";

const worker = new Worker(new URL("./worker.ts", import.meta.url), { type: "module" });
const fromWorker = new Promise<MessageEvent<string>>((resolve) => worker.addEventListener("message", resolve));
const seen = {
  missingWasm: await loadText(litert, { wasm: "./nowhere" }).catch(String),
  page: await greet(await loadText(litert, { threads: 2 })),
  worker: (await fromWorker).data,
  tfjs: await greet(await loadForTfjs(tf, { accelerator: "cpu" })),
};
document.querySelector("#result")?.append(JSON.stringify(seen));
