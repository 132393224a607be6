// usage: visit.cjs FOLDER
// Opens the folder's index.html in headless Chromium, and prints what the page writes into #result.
const { findChromium, openPage } = require("../../onnxtf_shapefix/js/browser.cjs");

openPage(findChromium(), { site: process.argv[2] }).then(async ({ page, url, close }) => {
  page.on("pageerror", console.error);
  try {
    await page.goto(`${url}site/index.html`);
    console.log(await page.textContent("#result:not(:empty)", { timeout: 90_000 }));
  } finally {
    await close();
  }
});
