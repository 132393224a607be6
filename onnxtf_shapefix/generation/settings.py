"""Read how a model treats text from the files beside its tokenizer, and store that as text.json.

The files are those of transformers, sentence-transformers and onnxruntime-genai.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..errors import BadInputError, brief

TOKENIZER_FILE, SETTINGS_FILE = "tokenizer.json", "text.json"
SETTINGS_VERSION = 1
_TEMPLATE_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_UNSET_LENGTH = 1 << 30  # transformers stores 1e30 for a tokenizer without a limit
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class TokenRules:
    """Which token may come next. The last four have the names and meanings that transformers gives them."""

    stop: Sequence[int] = ()
    forced: Sequence[Sequence[int]] = ()  # for each of the first steps, the tokens of which the likeliest is taken
    suppress: Sequence[int] = ()
    suppress_first: Sequence[int] = ()  # at the first step that is not forced
    bad_words: Sequence[Sequence[int]] = ()  # runs of several tokens, whose last may not follow the others
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0


@dataclass(frozen=True)
class Embedding:
    """How one vector is made of a text. The defaults suit a folder that has no sentence-transformers modules."""

    pooling: Sequence[str] = ("mean",)  # by sentence-transformers' names; several are concatenated
    normalize: bool = True
    max_length: int | None = None  # a longer text is cut to this many tokens
    lowercase: bool = False
    prefix: str = ""
    pools_prefix: bool = True
    further_modules: Sequence[str] = ()  # such as Dense; only a graph that includes them gives the right vector


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Path
    rules: TokenRules = TokenRules()
    start: int | None = None  # the first token of a decoder that follows an encoder
    bos: int | None = None  # the prompt, if the text is empty
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # the template's variables, such as eos_token
    clean_up_spaces: bool = False  # decoded text loses the spaces before punctuation
    embedding: Embedding = Embedding()

    @property
    def stop(self) -> Sequence[int]:
        return self.rules.stop

    def to_json(self) -> str:
        stored = {name: value for name, value in asdict(self).items() if name != "tokenizer"}
        return json.dumps({"version": SETTINGS_VERSION} | stored) + "\n"


def find_text_settings(model: Path) -> TextSettings | None:
    """The settings of a model's file or folder, or None if it has no tokenizer.json."""
    files = ConfigFiles(model if model.is_dir() else model.parent)
    tokenizer = files.find(TOKENIZER_FILE)
    return _read(tokenizer, files) if tokenizer else None


def read_text_settings(tokenizer: Path) -> TextSettings:
    """The settings that lie beside this tokenizer."""
    return _read(tokenizer, ConfigFiles(tokenizer.parent))


def read_tokenizer_json(path: Path) -> dict[str, Any]:
    """Read a tokenizer.json, with all its parts present, and without the padding and truncation of its last use."""
    try:
        stored = json.loads(path.read_bytes())
        stored["model"]["vocab"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadInputError(f"{path} cannot be read: {brief(error)}. Give the model's tokenizer.json.") from None
    parts = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return {"added_tokens": [], **parts, **stored, "padding": None, "truncation": None}


class ConfigFiles:
    """A model's folder. Graphs are often kept in its sub-folder onnx/, so a search from there goes on above."""

    def __init__(self, folder: Path) -> None:
        folder = folder.absolute()
        self.folders = [folder, folder.parent] if folder.name == "onnx" else [folder]

    def find(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def text(self, name: str) -> str | None:
        path = self.find(name)
        try:
            return path.read_text("utf-8-sig") if path else None
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from None

    def json(self, name: str) -> Any:
        """The parsed file, or an empty dict if there is none."""
        path = self.find(name)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from None


def _unreadable(path: object, error: Exception) -> BadInputError:
    return BadInputError(f"{path} cannot be read: {brief(error)}. Download it again, or move it away.")


def _read(tokenizer: Path, files: ConfigFiles) -> TextSettings:
    try:
        stored = files.json(SETTINGS_FILE)
        if isinstance(stored, dict) and {"version", "rules", "embedding"} <= stored.keys():
            return _from_stored(tokenizer, stored)
        return _from_configs(tokenizer, files)
    except (TypeError, AttributeError, LookupError, ValueError) as error:
        raise _unreadable(f"a config file beside {tokenizer}", error) from None


def _from_stored(tokenizer: Path, stored: dict[str, Any]) -> TextSettings:
    if stored["version"] != SETTINGS_VERSION:
        raise BadInputError(
            f"{tokenizer.with_name(SETTINGS_FILE)} has version {stored['version']}, "
            f"and this release reads {SETTINGS_VERSION}. Upgrade it."
        )

    def known(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
        return {own.name: values[own.name] for own in fields(kind) if own.name in values}

    rules = TokenRules(**known(TokenRules, stored["rules"]))
    embedding = Embedding(**known(Embedding, stored["embedding"]))
    parts = {"tokenizer": tokenizer, "rules": rules, "embedding": embedding}
    return TextSettings(**known(TextSettings, stored | parts))


def _from_configs(path: Path, files: ConfigFiles) -> TextSettings:
    tokenizer = read_tokenizer_json(path)
    config = files.json("special_tokens_map.json") | _without_nulls(files.json("tokenizer_config.json"))
    special = {name: _content(config[name]) for name in _TEMPLATE_TOKENS if config.get(name)}
    model, genai = files.json("config.json"), files.json("genai_config.json")
    of_model = _without_nulls(model.get("text_config") or {}) | _without_nulls(model)
    of_genai = genai.get("search", {}) | genai.get("model", {})
    # As in transformers, config.json holds the generation settings only where they have no file of their own.
    generation = _without_nulls(of_genai) | (_without_nulls(files.json("generation_config.json")) or of_model)
    ends = [generation.get("eos_token_id"), of_genai.get("eos_token_id"), _id_of(tokenizer, special.get("eos_token"))]
    stop = _ids(ends) or [token["id"] for token in tokenizer["added_tokens"] if token.get("special")]
    return TextSettings(
        path,
        _token_rules(generation, stop),
        start=(of_model | generation).get("decoder_start_token_id"),
        bos=generation.get("bos_token_id"),
        chat_template=_chat_template(files, config),
        special_tokens=special,
        # transformers leaves the spaces of a BPE tokenizer alone, since it keeps those of the text.
        clean_up_spaces=bool(config.get("clean_up_tokenization_spaces")) and "merges" not in tokenizer["model"],
        embedding=_embedding(files, config),
    )


def _without_nulls(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None}


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _ids(values: Iterable[int | list[int] | None]) -> list[int]:
    """Each distinct id in these settings, which hold one id, a list or nothing."""
    lists = (value if isinstance(value, list) else [value] for value in values if value is not None)
    return list(dict.fromkeys(int(token) for tokens in lists for token in tokens))


def _id_of(tokenizer: Mapping[str, Any], token: str | None) -> int | None:
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram has a piece and its score for each id
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    return (vocabulary | {added["content"]: added["id"] for added in tokenizer["added_tokens"]}).get(token)


def _token_rules(generation: Mapping[str, Any], stop: list[int]) -> TokenRules:
    bad_words = generation.get("bad_words_ids", ())
    bad_tokens = [word for word in bad_words if len(word) == 1 and word[0] not in stop]
    return TokenRules(
        stop=stop,
        forced=_forced_tokens(generation),
        suppress=_ids([generation.get("suppress_tokens"), *bad_tokens]),
        suppress_first=_ids([generation.get("begin_suppress_tokens")]),
        bad_words=[list(map(int, word)) for word in bad_words if len(word) > 1],
        repetition_penalty=float(generation.get("repetition_penalty", 1)),
        no_repeat_ngram_size=int(generation.get("no_repeat_ngram_size", 0)),
        min_length=int(generation.get("min_length", 0)),
        min_new_tokens=int(generation.get("min_new_tokens", 0)),
    )


def _forced_tokens(generation: Mapping[str, Any]) -> list[list[int]]:
    """The choices at each step after the start token. Whisper leaves its language open, for the model to detect."""
    languages, tasks = generation.get("lang_to_id", {}), generation.get("task_to_id", {})
    steps = [token for _, token in sorted(generation.get("forced_decoder_ids", ()), key=lambda pair: pair[0])]
    if languages and tasks:
        language, task, *rest = [*steps, None, None]
        language = languages.get(generation.get("language"), language)
        steps = [language, tasks.get(generation.get("task"), task or tasks.get("transcribe")), *filter(None, rest)]
    elif not steps and "forced_bos_token_id" in generation:
        steps = [generation["forced_bos_token_id"]]
    if generation.get("no_timestamps_token_id") not in (None, *steps):
        steps.append(generation["no_timestamps_token_id"])
    choices = [sorted(languages.values()) if token is None else [int(token)] for token in steps]
    return [tokens for tokens in choices if tokens]


def _chat_template(files: ConfigFiles, config: Mapping[str, Any]) -> str | None:
    template = files.text("chat_template.jinja") or (config | files.json("chat_template.json")).get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template or None


def _embedding(files: ConfigFiles, tokenizer_config: Mapping[str, Any]) -> Embedding:
    encoder, prompts = files.json("sentence_bert_config.json"), files.json("config_sentence_transformers.json")
    longest = encoder.get("max_seq_length") or tokenizer_config.get("model_max_length") or _UNSET_LENGTH
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in files.json("modules.json")}
    pooling = files.json(f"{modules.get('Pooling', '1_Pooling')}/config.json")
    if "Pooling" in modules and not pooling:
        raise BadInputError(
            f"{files.find('modules.json')} names the folder {modules['Pooling']}, whose config.json is missing. "
            "Download it too."
        )
    modes = pooling.get("pooling_mode") or [mode for switch, mode in _POOLING_SWITCHES.items() if pooling.get(switch)]
    return Embedding(
        pooling=[modes] if isinstance(modes, str) else modes or ["mean"],
        normalize="Normalize" in modules or not modules,
        max_length=int(longest) if longest < _UNSET_LENGTH else None,
        lowercase=bool(encoder.get("do_lower_case")),
        prefix=(prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), ""),
        pools_prefix=bool(pooling.get("include_prompt", True)),
        further_modules=[name for name in modules if name not in ("Transformer", "Pooling", "Normalize")],
    )
