// The cases that the Python drivers run too, and what only the JavaScript has.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { Tokenizer } from "@huggingface/tokenizers";
import { fit, joinAlong, readInputs, sliceAlong } from "../../onnxtf_shapefix/js/model/arrays.mjs";
import { argmax, sample } from "../../onnxtf_shapefix/js/model/sampling.mjs";
import { chooseChunk, evaluate } from "../../onnxtf_shapefix/js/model/sizes.mjs";
import { normalized, pool } from "../../onnxtf_shapefix/js/text/pooling.mjs";
import { applyRules } from "../../onnxtf_shapefix/js/text/rules.mjs";
import { streamText } from "../../onnxtf_shapefix/js/text/stream.mjs";
import { renderChat } from "../../onnxtf_shapefix/js/text/text_model.mjs";

const cases = JSON.parse(readFileSync(new URL("../generation/driver_cases.json", import.meta.url), "utf8"));
const NO_RULES = { stop: [], forced: [], suppress: [], suppress_first: [], bad_words: [], repetition_penalty: 1 };

const RESULTS = {
  chunks: ({ count, room, chunks, may_pad }) => chooseChunk(count, room, chunks, may_pad),
  sizes: ({ size, sizes }) => evaluate(size, sizes),
  samples: ({ probabilities, temperature, top_p, draw }) =>
    sample(Float32Array.from(probabilities, Math.log), temperature, top_p, () => draw),
  rules({ logits, rules, prompt, generated }) {
    const allowed = applyRules(Float32Array.from(logits), { ...NO_RULES, ...rules }, prompt, generated);
    return Array.from(allowed, (logit) => (logit === -Infinity ? null : logit));
  },
  chats: ({ template, special_tokens, messages }) => renderChat({ chat_template: template, special_tokens }, messages),
  async streams({ ids, context, clean_up_spaces }) {
    const pieces = [];
    for await (const piece of streamText(new Tokenizer(cases.tokenizer, {}), ids, context, clean_up_spaces)) {
      pieces.push(piece);
    }
    return pieces;
  },
};

for (const [kind, resultOf] of Object.entries(RESULTS)) {
  for (const entry of cases[kind]) {
    test(`${kind}: ${entry.name}`, async () => assert.deepEqual(await resultOf(entry), entry.expected));
  }
}

test("each pooling gives what sentence-transformers defines", () => {
  const rows = Float32Array.of(1, -2, 4, -8, 7, -5, 0, -1);
  const pooled = (modes, first) => Array.from(pool(rows, 2, modes, first), (value) => +value.toFixed(5));
  assert.deepEqual(pooled(["cls", "max", "mean"]), [1, -2, 7, -1, 3, -4]);
  assert.deepEqual(pooled(["mean_sqrt_len_tokens", "weightedmean", "lasttoken"]), [6, -8, 3, -3.7, 0, -1]);
  assert.deepEqual(pooled(["mean"], 2), [3.5, -3]);
  assert.deepEqual(normalized(Float32Array.of(3, -4)), Float32Array.of(0.6, -0.8));
  assert.throws(() => pooled(["median"]), /pooling is one of/);
});

test("arrays are padded, sliced and joined along an inner axis", () => {
  const array = { data: Int32Array.of(1, 2, 3, 4, 5, 6), shape: [2, 3] };
  assert.deepEqual(fit(array, [3, 2], 9).data, Int32Array.of(1, 2, 4, 5, 9, 9));
  const parts = [sliceAlong(array, 1, 0, 2), sliceAlong(array, 1, 2, 3)];
  assert.deepEqual(parts[1], { data: Int32Array.of(3, 6), shape: [2, 1] });
  assert.deepEqual(joinAlong(parts, 1), array);
});

test("an integer that does not fit in 32 bits is refused", () => {
  const ids = { data: BigInt64Array.of(1n << 32n), shape: [1] };
  assert.throws(() => readInputs({ ids: { dtype: "int32" } }, { ids }), /not a 32-bit integer/);
});

test("logits that are not numbers give no token", () => {
  assert.throws(() => argmax(Float32Array.of(1, Number.NaN)), /not numbers/);
});
