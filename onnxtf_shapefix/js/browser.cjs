// Opens headless Chromium on a page served from this process, on the loopback interface only.
const crypto = require("node:crypto");
const fs = require("node:fs");
const http = require("node:http");
const path = require("node:path");

const TYPES = {
  ".html": "text/html",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".wasm": "application/wasm",
};
const FLAGS = [
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  // Software rendering gives the same numbers on machines with and without a GPU.
  "--use-angle=swiftshader",
  "--enable-unsafe-swiftshader",
];
const WEBGPU_FLAGS = [
  "--enable-unsafe-webgpu",
  "--use-webgpu-adapter=swiftshader",
  "--enable-features=Vulkan",
  "--use-vulkan=swiftshader",
];

// `folders` maps the first part of a URL to a folder. Only the one named "tensors" can be written to.
async function serve(folders) {
  const secret = crypto.randomUUID(); // other users of this machine can reach the port
  const server = http.createServer((request, response) => {
    const [, token, mount, ...rest] = new URL(request.url, "http://127.0.0.1").pathname.split("/");
    const headers = { "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp" };
    if (token === secret && mount === "")
      return response.writeHead(200, { ...headers, "Content-Type": "text/html" }).end();
    const root = token === secret && Object.hasOwn(folders, mount) ? path.resolve(folders[mount]) : null;
    const file = root && path.join(root, decodeURIComponent(rest.join("/")));
    if (!file?.startsWith(root + path.sep)) return response.writeHead(404).end();
    if (request.method === "PUT" && mount === "tensors") {
      return request.pipe(fs.createWriteStream(file)).on("close", () => response.end());
    }
    if (!fs.statSync(file, { throwIfNoEntry: false })?.isFile()) return response.writeHead(404).end();
    // With no-store Chromium leaves unread bodies on its six connections, and TF.js reads none until all shards answer.
    response.writeHead(200, {
      ...headers,
      "Cache-Control": "no-cache",
      "Content-Type": TYPES[path.extname(file)] ?? "application/octet-stream",
    });
    fs.createReadStream(file).pipe(response);
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  return { server, url: `http://127.0.0.1:${server.address().port}/${secret}/` };
}

async function openPage(executablePath, folders, webgpu = false) {
  const { server, url } = await serve(folders);
  const args = [...FLAGS, ...(webgpu ? WEBGPU_FLAGS : [])];
  const browser = await require("playwright-core").chromium.launch({ executablePath, args });
  const page = await browser.newPage();
  await page.goto(url);
  return { page, url, close: () => browser.close().then(() => server.close()) };
}

// For the scripts. The package itself is told where Chromium is.
const findChromium = () =>
  process.env.CHROME_PATH ?? require("node:child_process").execFileSync("which", ["chromium"]).toString().trim();

module.exports = { findChromium, openPage, serve };
