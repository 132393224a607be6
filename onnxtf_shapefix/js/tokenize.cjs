// usage: tokenize.cjs MODEL_FOLDER EMPTY_FOLDER < REQUEST.json
// Prints the ids that a folder's text.mjs makes of some texts and chats. The model itself is not loaded.
const fs = require("node:fs");
const path = require("node:path");
const { pathToFileURL } = require("node:url");

process.getBuiltinModule ??= require; // text.mjs reads files with it, and Node has it since 20.16

async function main(modelFolder, folder) {
  const { texts, chats } = JSON.parse(fs.readFileSync(0, "utf8"));
  for (const name of ["text.mjs", "text.json", "tokenizer.json"]) {
    fs.copyFileSync(path.join(modelFolder, name), path.join(folder, name));
  }
  fs.writeFileSync(path.join(folder, "model.mjs"), "export const load = async () => ({});");
  fs.symlinkSync(process.env.NODE_PATH, path.join(folder, "node_modules"));
  const model = await (await import(pathToFileURL(path.join(folder, "text.mjs")).href)).loadText();
  const ofChat = (messages) => {
    try {
      return model.encodeChat(messages);
    } catch (error) {
      return error.message;
    }
  };
  const ids = texts.map((text) => model.encode(text));
  return { ids, decoded: ids.map((own) => model.decode(own)), chats: chats.map(ofChat) };
}

main(...process.argv.slice(2))
  .catch((error) => ({ error: error.message }))
  .then((reply) => console.log(JSON.stringify(reply)));
