"""Text settings, from the files that transformers, sentence-transformers and onnxruntime-genai write."""

import json

import pytest
from example_page import write_tokenizer

from onnxtf_shapefix import BadInputError
from onnxtf_shapefix.formats.text_files import write_text_files
from onnxtf_shapefix.generation.settings import Embedding, find_text_settings
from onnxtf_shapefix.generation.text import TextTokenizer, render_chat

pytestmark = pytest.mark.quick
WHISPER = {
    "decoder_start_token_id": 1,
    "eos_token_id": 2,
    "forced_decoder_ids": [[1, None], [2, 7]],
    "lang_to_id": {"<|en|>": 5, "<|de|>": 4},
    "task_to_id": {"transcribe": 7, "translate": 6},
    "no_timestamps_token_id": 8,
    "suppress_tokens": [9],
    "begin_suppress_tokens": [2],
}


def settings_of(folder, files, model="model.onnx"):
    write_tokenizer(folder)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")  # as Notepad saves it
    return find_text_settings(folder / model)


def test_every_stop_token_is_known(tmp_path):
    files = {
        "generation_config.json": {"eos_token_id": [3, 4]},
        "genai_config.json": {"model": {"eos_token_id": 5}},
        "tokenizer_config.json": {"eos_token": {"content": "!"}},
        "config.json": {"eos_token_id": 6},  # transformers ignores it beside a generation_config.json
    }
    assert settings_of(tmp_path, files, "onnx/model_q4.onnx").stop == [3, 4, 5, ord("!")]


@pytest.mark.parametrize(
    ("config", "forced"),
    [
        (WHISPER, [[4, 5], [7], [8]]),
        (WHISPER | {"forced_decoder_ids": None, "language": "<|en|>", "task": "translate"}, [[5], [6], [8]]),
        ({"forced_decoder_ids": [[1, 8]], "no_timestamps_token_id": 8}, [[8]]),  # Whisper for English alone
        ({"forced_bos_token_id": 0}, [[0]]),  # BART
    ],
)
def test_forced_tokens(tmp_path, config, forced):
    assert settings_of(tmp_path, {"generation_config.json": config}).rules.forced == forced


def test_sentence_transformers_modules(tmp_path):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense")]
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules],
        "sentence_bert_config.json": {"max_seq_length": 256},
        "tokenizer_config.json": {"model_max_length": 512},
    }
    with pytest.raises(BadInputError, match="names the folder 1_Pooling"):
        settings_of(tmp_path, files)
    files["1_Pooling/config.json"] = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    assert settings_of(tmp_path, files).embedding == Embedding(["cls"], False, 256, further_modules=["Dense"])


def test_stored_settings_read_back_and_take_a_later_field(tmp_path):
    settings = settings_of(tmp_path, {"generation_config.json": WHISPER, "chat_template.jinja": "a\n{{ 1 }}\n"})
    _, stored = write_text_files(settings, tmp_path / "text")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"added_later": 1}))
    again = find_text_settings(tmp_path / "text")
    assert again.to_json() == settings.to_json() and again.start == 1
    assert render_chat(again, []) == "a\n1"


def test_stored_padding_and_truncation_do_not_change_a_prompt(tmp_path):
    write_tokenizer(tmp_path)
    path = tmp_path / "tokenizer.json"
    padding = {"strategy": {"Fixed": 16}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "x"}
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"padding": padding, "truncation": truncation}))
    assert TextTokenizer(path).encode("Hello") == list(b"Hello")


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('roles must alternate') }}", "roles must alternate"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_template_that_fails_says_why(tmp_path, template, message):
    with pytest.raises(BadInputError, match=message):
        render_chat(settings_of(tmp_path, {"chat_template.jinja": template}), [{"role": "user", "content": ""}])


def test_a_broken_config_is_named(tmp_path):
    with pytest.raises(BadInputError, match="generation_config.json cannot be read"):
        settings_of(tmp_path, {"generation_config.json": "{"})
