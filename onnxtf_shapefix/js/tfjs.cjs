// Starts TF.js for runner.cjs.
function underNode(io) {
  const tf = require("@tensorflow/tfjs");
  require("@tensorflow/tfjs-backend-wasm");
  require("./tfjs_session.js");
  return globalThis.openSession(tf, "wasm", io);
}

async function inPage(page, backend) {
  const plugins = ["wasm", "webgpu"].includes(backend) ? [`tfjs-backend-${backend}/dist/tf-backend-${backend}.min.js`] : [];
  for (const script of ["tfjs/dist/tf.min.js", ...plugins]) await page.addScriptTag({ url: `npm/@tensorflow/${script}` });
  await page.addScriptTag({ url: "js/tfjs_session.js" });
  await page.evaluate(async (backend) => {
    tf.wasm?.setWasmPaths(new URL("npm/@tensorflow/tfjs-backend-wasm/dist/", location.href).href);
    // Small tensors would otherwise run on the CPU, which hides the GPU kernels' faults.
    if (backend.startsWith("web")) tf.env().set(`${backend.toUpperCase()}_CPU_FORWARD`, false);
    globalThis.session = await openSession(tf, backend, io);
  }, backend);
}

module.exports = { underNode, inPage };
