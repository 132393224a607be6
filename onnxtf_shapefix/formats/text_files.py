"""Write a model's tokenizer and text settings, for `generate` and text.mjs."""

from __future__ import annotations

import json
from pathlib import Path

from ..generation.settings import SETTINGS_FILE, TOKENIZER_FILE, TextSettings, read_tokenizer_json

TEXT_FOLDER = "text"  # in the output folder, for the formats that have no folder of their own


def write_text_files(settings: TextSettings, folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    tokenizer = json.dumps(read_tokenizer_json(settings.tokenizer), ensure_ascii=False, separators=(",", ":"))
    (folder / TOKENIZER_FILE).write_text(tokenizer, "utf-8", "backslashreplace")
    (folder / SETTINGS_FILE).write_text(settings.to_json(), "utf-8")
    return [folder / TOKENIZER_FILE, folder / SETTINGS_FILE]


def find_text_files(artifact: Path) -> Path | None:
    """The tokenizer that was written with this artifact, or into this output folder."""
    folder = (artifact if artifact.is_dir() else artifact.parent).absolute()
    homes = [folder, folder.parent] if folder.name in ("static", "encoder", "decoder") else [folder]
    places = [home / name for home in homes for name in ("", TEXT_FOLDER, "litertjs", "tfjs")]
    written = [place for place in places if (place / SETTINGS_FILE).is_file()]
    return next((place / TOKENIZER_FILE for place in [*written, *homes] if (place / TOKENIZER_FILE).is_file()), None)
