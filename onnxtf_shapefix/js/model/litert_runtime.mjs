// Starts LiteRT.js in a page, in a worker or under Node, unless the caller has.
import { download, nodeModule } from "./files.mjs";

const MOST_THREADS = 4;

/** The script and the wasm of each build. A bundler finds them by these URLs, and ships them with the app. */
const BUILDS = {
  litert_wasm_internal: () => [
    new URL("@litertjs/core/wasm/litert_wasm_internal.js", import.meta.url),
    new URL("@litertjs/core/wasm/litert_wasm_internal.wasm", import.meta.url),
  ],
  litert_wasm_compat_internal: () => [
    new URL("@litertjs/core/wasm/litert_wasm_compat_internal.js", import.meta.url),
    new URL("@litertjs/core/wasm/litert_wasm_compat_internal.wasm", import.meta.url),
  ],
  litert_wasm_threaded_internal: () => [
    new URL("@litertjs/core/wasm/litert_wasm_threaded_internal.js", import.meta.url),
    new URL("@litertjs/core/wasm/litert_wasm_threaded_internal.wasm", import.meta.url),
  ],
  litert_wasm_jspi_internal: () => [
    new URL("@litertjs/core/wasm/litert_wasm_jspi_internal.js", import.meta.url),
    new URL("@litertjs/core/wasm/litert_wasm_jspi_internal.wasm", import.meta.url),
  ],
};
let starting;

/** Gives the number of threads to run on. */
export async function startLiteRt(litert, { wasm, accelerator, threads }) {
  if (!litert?.loadAndCompile) {
    throw new TypeError('give LiteRT.js as the first argument: import * as litert from "@litertjs/core"');
  }
  if (!litert.getGlobalLiteRtPromise()) {
    starting ??= loadBuild(litert, wasm, accelerator, threads).finally(() => {
      starting = undefined;
    });
  }
  await starting;
  const available = (await litert.getGlobalLiteRtPromise()).liteRtWasm.getThreadCount();
  return Math.max(1, Math.min(available, threads ?? defaultThreads()));
}

/** Threads wait by spinning, so a core's second hardware thread slows them down. */
const defaultThreads = () => Math.min(MOST_THREADS, Math.ceil((globalThis.navigator?.hardwareConcurrency ?? 1) / 2));

async function chooseBuild(litert, folder, accelerator, threads) {
  if (!(await litert.supportsFeature("relaxedSimd"))) return "litert_wasm_compat_internal";
  // With JSPI, an operator that WebGPU lacks runs on wasm. Without it, the whole model does.
  if (accelerator === "webgpu" && (await litert.supportsFeature("jspi"))) return "litert_wasm_jspi_internal";
  // A thread is a worker, whose script must be of the page's own origin.
  const isOwn = () => locateBuild("litert_wasm_threaded_internal", folder)[0].origin === globalThis.location.origin;
  const hasThreads = globalThis.crossOriginIsolated && (threads ?? defaultThreads()) > 1 && isOwn();
  return hasThreads ? "litert_wasm_threaded_internal" : "litert_wasm_internal";
}

/** The URLs of a build: in the `folder` that was given, where a bundler put them, or in the package. */
function locateBuild(build, folder) {
  const here = import.meta.url;
  const inFolder = (url) => [".js", ".wasm"].map((suffix) => new URL(build + suffix, url));
  if (folder) {
    const path = String(folder).replace(/\/?$/, "/");
    const isPath = !path.includes("://") && nodeModule("node:url");
    return inFolder(isPath ? isPath.pathToFileURL(path) : new URL(path, globalThis.location?.href));
  }
  const bundled = BUILDS[build]();
  if (bundled[0].href !== new URL(["@litertjs/core/wasm/", build, ".js"].join(""), here).href) return bundled;
  try {
    return inFolder(new URL("../wasm/", import.meta.resolve("@litertjs/core")));
  } catch {
    return bundled;
  }
}

async function loadBuild(litert, folder, accelerator, threads) {
  const [script, binary] = locateBuild(await chooseBuild(litert, folder, accelerator, threads), folder);
  const original = { importScripts: globalThis.importScripts, warn: console.warn };
  try {
    // LiteRT.js loads its script by a tag or by importScripts. Node and module workers have neither.
    if (!globalThis.document && !canImportScripts()) await provideImportScripts(script);
    const printErr = (line) => /^INFO: |NPU accelerator could not be loaded/.test(line) || console.error(line);
    globalThis.Module = { locateFile: () => binary.href, mainScriptUrlOrBlob: script.href, printErr };
    // It logs a stack trace wherever there is no WebGPU, wanted or not.
    console.warn = (...parts) => /default WebGPU device/.test(parts[0]) || original.warn(...parts);
    await litert.loadLiteRt(withScriptSuffix(script));
  } catch (cause) {
    throw new Error(
      `LiteRT.js could not load its wasm from ${new URL(".", binary)} (${cause?.message ?? "the script is missing"}). ` +
        "Serve the folder node_modules/@litertjs/core/wasm, and give its URL as the option `wasm`",
      { cause },
    );
  } finally {
    Object.assign(globalThis, { importScripts: original.importScripts, Module: undefined });
    console.warn = original.warn;
  }
}

/** LiteRT.js takes a URL for a folder unless it ends in .js, which one with a query does not. */
const withScriptSuffix = (url) => (url.href.endsWith(".js") ? url.href : `${url.href}#.js`);

function canImportScripts() {
  try {
    globalThis.importScripts();
    return true;
  } catch {
    return false;
  }
}

async function provideImportScripts(script) {
  const source = `${new TextDecoder().decode(await download(script))}\nreturn ModuleFactory;`;
  const require = nodeModule("node:module")?.createRequire(script);
  const factory = new Function("require", "__dirname", "__filename", source)(require, "", script.href);
  if (require) {
    globalThis.self ??= /** @type {any} */ (globalThis);
    globalThis.navigator ??= /** @type {any} */ ({});
  }
  globalThis.importScripts = () => {
    globalThis.ModuleFactory = factory;
  };
}
