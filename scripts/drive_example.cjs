// usage: drive_example.cjs CHROMIUM FOLDER BACKEND PROMPT COUNT [SCREENSHOT]
// Uses the example page as a visitor would, twice, and prints what it showed as JSON.
const path = require("path");
const { openPage } = require("../onnxtf_shapefix/js/browser.cjs");

async function main(chromium, folder, backend, prompt, count, screenshot) {
  const root = path.join(__dirname, "..");
  const folders = { examples: path.join(root, "examples"), node_modules: path.join(root, "node_modules"), model: folder };
  const { page, url, close } = await openPage(chromium, folders, backend === "webgpu");
  try {
    page.setDefaultTimeout(600_000);
    await page.goto(`${url}examples/browser/index.html?model=../../model&backend=${backend}`);
    await page.waitForFunction(() => /^(Ready|Error)/.test(document.getElementById("status").textContent));
    if (await page.isDisabled("#generate")) throw new Error(await page.textContent("#status"));
    await page.fill("#prompt", prompt);
    await page.fill("#count", count);
    const tensors = [await page.evaluate(() => tf.memory().numTensors)];
    for (let run = 0; run < 2; run++) {
      await page.click("#generate");
      await page.waitForSelector("#generate:enabled");
      tensors.push(await page.evaluate(() => tf.memory().numTensors));
    }
    if (screenshot) await page.screenshot({ path: screenshot });
    const tokens = JSON.parse(await page.getAttribute("#output", "data-tokens"));
    const loaded = await page.evaluate(() => document.getElementById("progress").value);
    console.log(JSON.stringify({ tokens, tensors, loaded, status: await page.textContent("#status"), text: await page.textContent("#output") }));
  } finally {
    await close();
  }
}

main(...process.argv.slice(2));
