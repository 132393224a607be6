"""The shipped model.mjs and text.mjs, in both runtimes, and the `generate` command, against onnxruntime."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from example_page import model_with_tokenizer, under_node
from greedy import greedy, open_onnx
from support import GPT2_CACHE, ROOT, normal, session, write

from onnxtf_shapefix import Generator, Stream
from onnxtf_shapefix.analysis.decoder import find_streaming_states
from onnxtf_shapefix.cli.main import main
from onnxtf_shapefix.formats import format_named
from onnxtf_shapefix.formats.job import Job
from onnxtf_shapefix.generation.settings import find_text_settings
from onnxtf_shapefix.ir.signature import signature_of
from onnxtf_shapefix.onnx_io.exporter import pack
from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.system.javascript import find_chromium, find_packages
from onnxtf_shapefix.validation.text_module import compare_text_module

pytestmark = pytest.mark.node
FORMATS = ("litertjs", "tfjs")
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
ENCODER = """g (int64[1, n] input_ids, int64[1, n] token_type_ids) => (float[1, n, 4] last_hidden_state) {
    words = Gather(table, input_ids) kinds = Gather(types, token_type_ids) last_hidden_state = Add(words, kinds) }"""
DENOISER = """g (float[1, 4] x, float[1, 4] state_in) => (float[1, 4] y, float[1, 4] state_out) {
    turned = MatMul(state_in, w) sum = Add(x, turned) state_out = Tanh(sum) y = Mul(state_out, x) }"""


def written(path, folder, **settings):
    """Write both formats in this process. Other tests validate them."""
    options = make_options(settings)
    prepared = prepare(path, options)
    model = prepared.fixed(options)[0]
    states = {} if prepared.decoder else find_streaming_states(prepared.analysis)
    parts = {"decoder": prepared.decoder, "states": states, "text": find_text_settings(path)}
    for name in FORMATS:
        format_named(name).writers[0].function(Job(pack(model), signature_of(model), folder, "model", options, **parts))
    return folder


def answer(prompt, count):
    return greedy(*open_onnx(GPT2_CACHE), prompt.encode(), count)


def text_of(ids):
    return bytes(ids).decode(errors="replace")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    model = folder / model_with_tokenizer(folder / "source")
    model.with_name("chat_template.jinja").write_text(TEMPLATE)
    return written(model, folder, static_lengths=[8])


@pytest.mark.parametrize("format", FORMATS)
def test_chat_and_complete_give_onnxruntimes_text(site, format):
    first = answer("u:Hi;a:", 6)
    seen = under_node(site / format, f"const stop = {first[2]};" + """
      const model = await loadText();
      const say = async (pieces) => (await all(pieces)).join("");
      const [hi, more] = [{ role: "user", content: "Hi" }, { role: "user", content: "More" }];
      const turns = [hi, { role: "assistant", content: "Yes" }, more];
      const seen = { first: await say(model.chat([hi], { maxTokens: 6 })) };
      // The cache of the first turn serves the second, so no other session is started.
      const { start } = model.model;
      model.model.start = undefined;
      seen.second = await say(model.chat(turns, { maxTokens: 6 }));
      model.model.start = start;
      seen.atOnce = await Promise.all(["One", "Two"].map((text) => say(model.complete(text, { maxTokens: 6 }))));
      const ids = [];
      await say(model.chat([hi], { stopTokens: [BigInt(stop)], onToken: (id) => ids.push(id) }));
      const controller = new AbortController();
      setTimeout(() => controller.abort(new Error("stopped by a timer")));
      const aborted = await failure(say(model.complete("A long prompt, in chunks", { signal: controller.signal })));
      const after = await say(model.complete("A long prompt, in chunks", { maxTokens: 6 }));
      return { ...seen, ids, aborted, after, embedded: await failure(model.embed(["Hi"])) };
    """)  # fmt: skip
    assert (seen["first"], seen["second"]) == (text_of(first), text_of(answer("u:Hi;a:Yes;u:More;a:", 6)))
    assert seen["atOnce"] == [text_of(answer(text, 6)) for text in ("One", "Two")]
    assert seen["ids"] == first[: first.index(first[2])] and seen["aborted"] == "stopped by a timer"
    assert seen["after"] == text_of(answer("A long prompt, in chunks", 6))
    assert "gives no vectors" in seen["embedded"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_session_takes_one_call_at_a_time(site, format):
    seen = under_node(site / format, """
      const model = await load(runtime), session = await model.start();
      const refusals = await Promise.all([session.feed([5, 17, 3]), session.feed([1, 2])].map(failure));
      const paused = session.generate([9], { maxTokens: 3 });
      const { value } = await paused.next();
      const next = await all(session.generate([4n], { maxTokens: 3 }));
      const overtaken = await failure(paused.next());
      const last = session.feed([1]);
      session.delete();
      return { refusals, value, next, overtaken, ends: [await failure(last), await failure(session.feed([1]))] };
    """)  # fmt: skip
    assert seen["refusals"][0] == "no error" and "busy with another call" in seen["refusals"][1]
    assert [seen["value"]] == answer("\5\21\3\11", 1) and "taken over" in seen["overtaken"]
    assert seen["next"] == greedy(*open_onnx(GPT2_CACHE), [5, 17, 3, 9, seen["value"], 4], 3)
    assert seen["ends"] == ["no error", "this session was deleted"]


@pytest.mark.parametrize(("flags", "prompt"), [([], "u:Hi;a:"), (["--raw"], "Hi"), (["--system", "S"], "s:S;u:Hi;a:")])
def test_the_command_needs_only_the_folder(site, capfd, flags, prompt):
    assert main(["generate", "-m", str(site), "--max-tokens", "6", *flags, "Hi"]) == 0
    shown = [ascii(c)[1:-1] if ord(c) < 160 and not c.isprintable() and c not in "\n\t" else c
             for c in text_of(answer(prompt, 6))]  # fmt: skip
    assert capfd.readouterr().out == "".join(shown) + "\n"


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (TEMPLATE, "tokenises texts and chats as Python does"),
        ("{{ messages | wordcount }}", "chat raises in text.mjs"),
        ("{{ 9007199254740993 }}", "writes a chat as '9007199254740992'"),
    ],
)
def test_validation_compares_the_two_template_engines(site, tmp_path, template, said):
    folder = shutil.copytree(site / "litertjs", tmp_path / "litertjs")
    settings = json.loads((folder / "text.json").read_text())
    (folder / "text.json").write_text(json.dumps(settings | {"chat_template": template}))
    [result] = compare_text_module(folder, 60)
    [message] = [*result.notes, *(objection.reason for objection in result.objections)]
    assert said in message and bool(result.objections) == ("writes" in said)


def test_a_decoder_without_a_cache_reads_its_text_again(tmp_path):
    graph = """g (int64[1, n] input_ids) => (float[1, n, 256] logits) {
        rows = Gather(table, input_ids) logits = CumSum(rows, axis) }"""
    path = tmp_path / model_with_tokenizer(tmp_path / "source", write(tmp_path, graph, table=(256, 256), axis=1))
    written(path, tmp_path, static_lengths=[2, 3, 4])
    expected = greedy(*open_onnx(path), b"Hi", 3)
    assert list(Generator(tmp_path).generate(list(b"Hi"), 3)) == expected
    for format in FORMATS:
        body = "return all((await load(runtime)).generate([72, 105], { maxTokens: 3 }));"
        assert under_node(tmp_path / format, body) == expected


def test_replaced_state_and_a_callers_embeddings(tmp_path):
    graph = """g (float[1, n, 4] inputs_embeds, float[1, 1, 4] past_state)
      => (float[1, n, 30] logits, float[1, 1, 4] present_state) <int64 along = {1}, int64[1] axes = {1}> {
        sums = CumSum(inputs_embeds, along) hidden = Add(sums, past_state) logits = MatMul(hidden, head)
        total = ReduceSum(inputs_embeds, axes) present_state = Add(total, past_state) }"""
    path, table, own = write(tmp_path, graph, head=(4, 30)), normal(30, 4), normal(1, 4)
    written(path, tmp_path, static_lengths=[4])
    prompt, expected = [3, -1, 4, 1, 5, 9, 2], []
    rows = [own[0] if token < 0 else table[token] for token in prompt]
    for _ in range(5):
        feed = {"inputs_embeds": np.array([rows]), "past_state": np.zeros((1, 1, 4), np.float32)}
        expected.append(session(path)(feed)["logits"][0, -1].argmax())
        rows.append(table[expected[-1]])
    assert list(Generator(tmp_path).generate(prompt, 5, embeddings=own, embed=table.__getitem__)) == expected
    for format in FORMATS:
        given = f"const [prompt, table, own] = {[prompt, table.tolist(), own[0].tolist()]};"
        first, again, refusal = under_node(tmp_path / format, given + """
          const session = await (await load(runtime)).start();
          const options = { maxTokens: 5, embeddings: Float32Array.from(own), embed: (id) => table[id] };
          const first = await all(session.generate(prompt, options));
          const again = await all(session.generate(await session.keepPrefix(prompt), options));
          return [first, again, await failure(session.feed([3]))];
        """)  # fmt: skip
        assert first == again == expected and "takes embeddings, and no token ids" in refusal


def test_embed_pools_and_truncates_as_the_folder_says(tmp_path):
    path = write(tmp_path, ENCODER, table=(256, 4), types=(2, 4))
    path = tmp_path / model_with_tokenizer(tmp_path / "source", path)
    path.with_name("sentence_bert_config.json").write_text('{"max_seq_length": 3}')
    written(path, tmp_path, static_lengths=[2, 3])
    expected = []
    for ids in (b"Hi", b"Hel"):
        feed = {"input_ids": np.array([list(ids)]), "token_type_ids": np.zeros((1, len(ids)), np.int64)}
        mean = session(path)(feed)["last_hidden_state"][0].mean(0)
        expected.append(mean / np.linalg.norm(mean))
    for format in FORMATS:
        body = 'return (await (await loadText()).embed(["Hi", "Hello"])).map((vector) => [...vector]);'
        np.testing.assert_allclose(under_node(tmp_path / format, body), expected, 1e-5)


def test_a_stream_keeps_its_state(tmp_path):
    path = write(tmp_path, DENOISER, w=(4, 4))
    written(path, tmp_path)
    chunks, state, expected = normal(3, 1, 4), np.zeros((1, 4), np.float32), []
    for chunk in chunks:
        output, state = session(path)({"x": chunk, "state_in": state}).values()
        expected.append(output[0])
    stream = Stream(tmp_path)
    np.testing.assert_allclose([stream.run({"x": chunk})["y"][0] for chunk in chunks], expected, 1e-4)
    for format in FORMATS:
        seen = under_node(tmp_path / format, f"const chunks = {chunks[:, 0].tolist()};" + """
          const stream = await (await load(runtime)).start(), seen = [];
          for (const data of chunks) seen.push([...(await stream.run({ x: { data, shape: [1, 4] } })).y.data]);
          return seen;
        """)  # fmt: skip
        np.testing.assert_allclose(seen, expected, 1e-4)


def test_under_node_it_starts_litert_itself_and_prints_no_trace(site):
    script = """import * as litert from "@litertjs/core";
    import { loadText } from "./litertjs/text.mjs";
    console.log(await loadText(litert, { wasm: "nowhere" }).catch((error) => error.message));
    for await (const _ of (await loadText(litert)).complete("Hi", { maxTokens: 2, onToken: console.log }));"""
    if not (site / "node_modules").exists():
        (site / "node_modules").symlink_to(find_packages())
    done = subprocess.run(["node", "--input-type=module"], input=script, text=True, capture_output=True, cwd=site)
    message, *ids = done.stdout.splitlines()
    assert "could not load its wasm from file://" in message and "the option `wasm`" in message
    assert list(map(int, ids)) == answer("Hi", 2) and "WebGPU" not in done.stderr


@pytest.mark.heavy
@pytest.mark.browser
def test_a_typescript_app_built_with_vite(site, tmp_path):
    app = shutil.copytree(ROOT / "tests/js/vite_app", tmp_path / "app")
    for format in FORMATS:
        shutil.copytree(site / format, app / "web" / format)
    (app / "node_modules").symlink_to(modules := find_packages())
    subprocess.run([modules / ".bin/tsc"], cwd=app, check=True)
    subprocess.run([modules / ".bin/vite", "build", "--base=./", "--logLevel=error"], cwd=app, check=True)
    environment = os.environ | {"CHROME_PATH": find_chromium(), "NODE_PATH": str(modules)}
    seen = json.loads(subprocess.check_output(["node", ROOT / "tests/js/visit.cjs", app / "dist"], env=environment))
    assert "could not load its wasm" in seen.pop("missingWasm")
    assert seen == dict.fromkeys(("page", "worker", "tfjs"), text_of(answer("u:Hi;a:", 6)))
