import * as litert from "@litertjs/core";
import { greet } from "./greet";
import { loadText } from "./web/litertjs/text.mjs";

loadText(litert, { threads: 1 })
  .then(greet)
  .then(postMessage, (error) => postMessage(String(error)));
