"""The shipped model.mjs in real LiteRT.js, under Node and on the example page."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from example_page import model_with_tokenizer, under_node, visit
from greedy import greedy, open_onnx
from support import ALBERT, GPT2_CACHE, heavy, session, write

from onnxtf_shapefix import convert
from onnxtf_shapefix.system.javascript import LITERT, SCRIPTS, find_chromium, find_packages

pytestmark = pytest.mark.node
PROMPT = "Hi there, you all"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    convert(model_with_tokenizer(folder / "source"), folder, to="litertjs", static_lengths=[8], cache_length=32)
    return folder


def test_generate_and_run_give_onnxruntimes_answers(site):
    ids = list(PROMPT.encode())
    seen = under_node(site / "litertjs", f"const ids = {ids};" + """
      const model = await load(runtime);
      const greedy = await all(model.generate(ids, { maxTokens: 8 }));
      const input_ids = { data: BigInt64Array.from(ids, BigInt), shape: [1, ids.length] };
      const { logits } = await model.run({ input_ids });
      const drawn = [];
      const sampling = (draw) => ({ maxTokens: 1, temperature: 2, topP: 0.3, random: () => draw });
      for (const draw of [0, 0.5, 0.999]) drawn.push(...await all(model.generate(ids, sampling(draw))));
      const pair = (data) => ({ data, shape: [1, 2] });
      return { greedy, drawn, logits: [...logits.data], shape: logits.shape,
        stopped: await all(model.generate(ids, { stopTokens: [greedy[0]] })),
        full: await failure(all(model.generate(ids, { maxTokens: 99 }))),
        unknown: await failure(all(model.generate([256]))),
        padded: await failure(model.run({ input_ids: pair([1, 2]), attention_mask: pair([0, 1]) })) };
    """)  # fmt: skip
    run, inputs = open_onnx(GPT2_CACHE)
    assert seen["greedy"] == greedy(run, inputs, ids, 8) and seen["stopped"] == []
    answers = []
    greedy(lambda feed: answers.append(run(feed)) or answers[0], inputs, ids, 1)
    logits = answers[0]["logits"]
    np.testing.assert_allclose(np.reshape(seen["logits"], seen["shape"]), logits, 1e-3, 1e-4)
    order = np.argsort(-logits[0, -1])
    mass = np.cumsum(np.exp(logits[0, -1, order].astype(float) / 2))
    kept = mass[: np.searchsorted(mass, 0.3 * mass[-1]) + 1]
    assert seen["drawn"] == [order[np.searchsorted(kept, draw * kept[-1])] for draw in (0, 0.5, 0.999)]
    assert seen["full"].startswith("the cache is full: it holds 32 tokens")
    assert "ids from 0 to 255" in seen["unknown"] and "without padding" in seen["padded"]


@pytest.mark.browser
def test_the_code_to_paste_runs_in_a_page(site):
    [artifact] = json.loads((site / "shapefix_report.json").read_text())["artifacts"]
    code = artifact["usage"].replace(str(site), "./site").replace("maxTokens: 32", "maxTokens: 8")  # its cache is short
    script = """
    const [helper, site, node_modules, code] = process.argv.slice(1);
    const { findChromium, openPage } = require(helper);
    const imports = Object.fromEntries(["core", "wasm-utils"].map(
      (name) => [`@litertjs/${name}`, `./node_modules/@litertjs/${name}/dist/index.js`]));
    imports["@huggingface/tokenizers"] = "./node_modules/@huggingface/tokenizers/dist/tokenizers.mjs";
    imports["@huggingface/jinja"] = "./node_modules/@huggingface/jinja/dist/index.js";
    openPage(findChromium(), { site, node_modules }).then(async ({ page, close }) => {
      await page.addScriptTag({ type: "importmap", content: JSON.stringify({ imports }) });
      await page.addScriptTag({ type: "module", content: `${code} globalThis.result = JSON.stringify(text);` });
      const result = page.waitForFunction("globalThis.result");
      await result.then(async (handle) => console.log(await handle.jsonValue())).finally(close);
    });"""
    modules = find_packages(runtime=LITERT)
    environment = os.environ | {"CHROME_PATH": find_chromium(), "NODE_PATH": str(modules)}
    command = ["node", "-e", script, SCRIPTS / "browser.cjs", site, modules, code]
    generate = f"return all((await load(runtime)).generate({list(b'Once upon a time')}, {{ maxTokens: 8 }}));"
    expected = bytes(under_node(site / "litertjs", generate)).decode(errors="replace")
    assert json.loads(subprocess.check_output(command, env=environment)) == expected


def test_the_next_text_reuses_the_caches_and_sees_nothing_of_the_last(site):
    ids = list(PROMPT.encode())
    seen = under_node(site / "litertjs", f"const ids = {ids};" + """
      const model = await load(runtime);
      const caches = Object.keys(model.manifest.decoder.caches);
      const spoilt = caches.map((name) => {
        const shape = model.inputs[name].shape.map((dim) => ({ batch: 1, past: 30 })[dim] ?? dim);
        return [name, { data: new Float32Array(shape.reduce((a, b) => a * b)).fill(NaN), shape }];
      });
      (await model.start(Object.fromEntries(spoilt))).delete();
      const tokens = await all(model.generate(ids, { maxTokens: 4 }));
      const late = await model.start();
      model.delete();
      late.delete();
      return tokens;
    """)  # fmt: skip
    assert seen == greedy(*open_onnx(GPT2_CACHE), ids, 4)


def test_rows_and_padding_on_any_axis(tmp_path):
    path = write(
        tmp_path,
        """g (float[seq, batch, 2] x, bool[batch, seq] keep) => (float[batch, 2, seq] y, bool[batch, seq] dropped) {
            y = Transpose<perm = [1, 2, 0]>(x)
            dropped = Not(keep)
        }""",
    )
    convert(path, tmp_path, to="litertjs", static_lengths=[4])
    feed = {"x": np.arange(12, dtype=np.float32).reshape(3, 2, 2), "keep": np.array([[1, 0, 1], [0, 0, 1]], bool)}
    given = json.dumps(
        {name: {"data": values.ravel().tolist(), "shape": values.shape} for name, values in feed.items()}
    )
    body = f"const outputs = await (await load(runtime)).run({given});"
    seen = under_node(tmp_path / "litertjs", body + "return Object.values(outputs).map((y) => [[...y.data], y.shape]);")
    assert [np.reshape(*pair).tolist() for pair in seen] == [values.tolist() for values in session(path)(feed).values()]


@pytest.mark.browser
@pytest.mark.parametrize("backend", ["wasm", *heavy("webgpu")])
def test_the_example_page_gives_onnxruntimes_tokens_and_leaks_no_tensor(site, backend):
    seen = visit(site, backend, 4, PROMPT, "x" * 31, PROMPT)
    first, too_long, again = seen["turns"]
    assert first["tokens"] == again["tokens"] == greedy(*open_onnx(GPT2_CACHE), PROMPT.encode(), 4)
    assert seen["loaded"] == 1 and first["text"].startswith(PROMPT)
    assert first["status"].endswith(f"tokens/s, in LiteRT.js on {backend}")
    assert len(too_long["tokens"]) == 2 and "the cache is full" in too_long["status"]
    # Between turns the page keeps the two layers' keys and values, and nothing else.
    assert [turn["tensors"] for turn in seen["turns"]] == [4, 4, 4]
    assert seen["tensorsAtLast"] == (4 if backend == "wasm" else 0)  # on wasm, the model keeps them for the next text


@pytest.mark.browser
@pytest.mark.heavy
def test_the_example_page_explains_a_download_that_was_cut_short(site, tmp_path):
    shutil.copytree(site, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "litertjs/model.tflite"
    file.write_bytes(file.read_bytes()[:1000])
    assert "bytes that the manifest gives" in visit(tmp_path, "wasm", 1)["status"]


@pytest.mark.slow
@pytest.mark.browser
def test_an_encoder_on_webgpu(tmp_path):
    """TensorFlow's converter leaves operands of different ranks, which the GPU delegate misreads."""
    assert convert(ALBERT, tmp_path, to="litertjs", static_lengths=[8], lengths=[5], browser="webgpu").passed
