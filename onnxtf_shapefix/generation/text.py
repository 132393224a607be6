"""Text to token ids and back, by the `tokenizers` library."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..errors import BadInputError, brief


def load_tokenizer(path: Path) -> Any:
    try:
        from tokenizers import CompiledTokenizer, Tokenizer  # noqa: F401  (only version 1 has the first)
    except ImportError:
        raise BadInputError("reading text needs the tokenizers library. Run: pip install 'tokenizers>=1'") from None
    try:
        return Tokenizer.from_str(path.read_text("utf-8-sig")).compile()
    except Exception as error:  # the library raises plain Exceptions
        raise BadInputError(f"{path} cannot be read: {brief(error)}. Give the model's tokenizer.json.") from None


def generation_settings(tokenizer: Path) -> dict[str, Any]:
    """Hugging Face keeps the start and stop tokens in a file beside the tokenizer."""
    path = tokenizer.with_name("generation_config.json")
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise BadInputError(f"{path} cannot be read: {brief(error)}. Download it again, or move it away.") from None
