"""Use a converted model as its users do: under Node, and on the example page in headless Chromium."""

import json
import os
import shutil
import subprocess

from support import GPT2_CACHE, ROOT

from onnxtf_shapefix.system.javascript import SCRIPTS, find_chromium, find_packages


def write_tokenizer(folder):
    """One token for each byte, whose id is its value."""
    unprintable = [code for code in range(256) if code <= 32 or 127 <= code <= 160 or code == 173]
    vocabulary = {chr(256 + unprintable.index(code) if code in unprintable else code): code for code in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    parts = {"added_tokens": [], "normalizer": None, "pre_tokenizer": level, "post_processor": None, "decoder": level}
    (folder / "tokenizer.json").write_text(
        json.dumps(parts | {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}})
    )


def visit(site, backend, count, *prompts):
    command = ["node", ROOT / "scripts/drive_example.cjs", site, "--backend", backend, "--count", str(count), *prompts]
    return json.loads(subprocess.check_output(command, env=os.environ | {"CHROME_PATH": find_chromium()}))


def model_with_tokenizer(folder, model=GPT2_CACHE):
    """A copy of the model, with a tokenizer beside it."""
    folder.mkdir()
    write_tokenizer(folder)
    return shutil.copy(model, folder)


_SCRIPT = """
const [helper, modules, folder] = process.argv.slice(1);
const all = async (items) => { const made = []; for await (const item of items) made.push(item); return made; };
const failure = (promise) => promise.then(() => "no error", (error) => error.message);
require(helper).loadUnderNode(modules).then(async (runtime) => {
  const { load } = await import(`${folder}/model.mjs`);
  const loadText = async (options) => (await import(`${folder}/text.mjs`)).loadText(runtime, options);
  BODY
}).then((result) => console.log(JSON.stringify(result)));
"""


def under_node(folder, body):
    """Runs JavaScript that has the `runtime`, and the folder's `load` and `loadText`, and gives what it returns."""
    if not (modules := folder.parent / "node_modules").exists():
        modules.symlink_to(find_packages())
    helper = SCRIPTS / ("tfjs.cjs" if folder.name == "tfjs" else "litert.cjs")
    command = ["node", "-e", _SCRIPT.replace("BODY", body), helper, modules, folder]
    output = subprocess.check_output(command, env=os.environ | {"NODE_PATH": str(modules)})
    return json.loads(output.splitlines()[-1])
