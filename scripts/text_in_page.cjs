// usage: text_in_page.cjs FOLDER < CALLS.json
// Makes calls of a folder's text.mjs in headless Chromium, and prints what each gave as JSON.
// A call is [method, argument, options]. One that generates gives { ids, text }.
const fs = require("node:fs");
const path = require("node:path");
const { findChromium, openPage } = require("../onnxtf_shapefix/js/browser.cjs");
const { importInPage } = require("../onnxtf_shapefix/js/litert.cjs");
const { loadInPage: loadTfjs } = require("../onnxtf_shapefix/js/tfjs.cjs");

async function makeCalls(calls) {
  const { loadText } = await import(new URL("model/text.mjs", location.href).href);
  const model = await loadText(globalThis.tf ?? litert);
  const results = [];
  for (const [method, argument, options] of calls) {
    if (method === "embed") {
      results.push((await model.embed(argument, options)).map((vector) => [...vector]));
      continue;
    }
    const result = { ids: [], text: "" };
    const onToken = (id) => result.ids.push(id);
    for await (const piece of model[method](argument, { ...options, onToken })) result.text += piece;
    results.push(result);
  }
  return results;
}

async function main(model) {
  const { page, close } = await openPage(findChromium(), { npm: path.join(__dirname, "../node_modules"), model });
  try {
    await importInPage(page, "npm");
    if (path.basename(model) === "tfjs") await loadTfjs(page, "npm", "wasm");
    console.log(JSON.stringify(await page.evaluate(`(${makeCalls})(${fs.readFileSync(0, "utf8")})`)));
  } finally {
    await close();
  }
}

main(process.argv[2]);
