// Turns a stream of token ids into text.

const INCOMPLETE_CHARACTER = /\ufffd+$/;
// The end of a text that the next token may turn into something that `cleanUpSpaces` changes.
const UNSETTLED_SPACES = /( (n'?|'[vr]?)?)+$/;

/** The text, without special tokens and ids that have no token. */
export function decode(tokenizer, ids) {
  const known = Array.from(ids, Number).filter((id) => tokenizer.id_to_token(id) !== undefined);
  return known.length
    ? tokenizer.decode(known, { skip_special_tokens: true, clean_up_tokenization_spaces: false })
    : "";
}

const cleanUpSpaces = (text) =>
  text
    .replace(/ ([.?!,])/g, "$1")
    .replaceAll(" ' ", "'")
    .replace(/ (n't|'m|'s|'ve|'re)/g, "$1");

/** Yields the text of the tokens in pieces of whole characters. `context` comes before them, and is left out. */
export async function* streamText(tokenizer, tokens, context = [], cleansUpSpaces = false) {
  const ids = [...context];
  const start = decode(tokenizer, ids).length;
  let text = "";
  let sent = 0;
  for await (const id of tokens) {
    ids.push(id);
    text = decode(tokenizer, ids).slice(start);
    if (cleansUpSpaces) text = cleanUpSpaces(text);
    let settled = text.replace(INCOMPLETE_CHARACTER, "");
    if (cleansUpSpaces) settled = settled.replace(UNSETTLED_SPACES, "");
    if (settled.length <= sent) continue;
    yield settled.slice(sent);
    sent = settled.length;
  }
  if (text.length > sent) yield text.slice(sent);
}
