import type { TextModel } from "./web/litertjs/text.mjs";

export async function greet(model: TextModel): Promise<string> {
  let text = "";
  const options = { maxTokens: 6, signal: new AbortController().signal };
  for await (const piece of model.chat([{ role: "user", content: "Hi" }], options)) text += piece;
  return text;
}
