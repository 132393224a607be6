// Between text and token ids, from Hugging Face's files. With a chat template, the text is a conversation.
import { Template } from "@huggingface/jinja";
import { Tokenizer } from "@huggingface/tokenizers";

export async function openText(folder) {
  const read = async (name) => {
    const reply = await fetch(new URL(name, folder));
    return reply.ok ? reply.text() : null;
  };
  const [vocabulary, settings, templateFile] = await Promise.all(
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"].map(read),
  );
  if (!vocabulary) throw new Error(`there is no tokenizer.json in ${folder}: copy the model's there`);
  const config = JSON.parse(settings ?? "{}");
  const tokenizer = new Tokenizer(JSON.parse(vocabulary), config);
  const source = templateFile ?? config.chat_template;
  const template = typeof source === "string" && new Template(source);
  const [bos_token, eos_token] = [config.bos_token, config.eos_token].map((token) => token?.content ?? token);
  return {
    isChat: Boolean(template),
    endToken: eos_token && tokenizer.encode(eos_token, { add_special_tokens: false }).ids[0],
    encode(messages) {
      if (!template) return tokenizer.encode(messages.at(-1).content).ids;
      const text = template.render({ messages, bos_token, eos_token, add_generation_prompt: true });
      return tokenizer.encode(text, { add_special_tokens: false }).ids;
    },
    decode: (ids) => (ids.length ? tokenizer.decode(ids, { skip_special_tokens: true }) : ""),
  };
}
