"""Text to token ids and back, by the `tokenizers` library."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..errors import BadInputError, brief


def load_tokenizer(path: Path) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise BadInputError("reading text needs the tokenizers library. Run: pip install tokenizers") from None
    try:
        return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises plain Exceptions
        raise BadInputError(f"{path} cannot be read: {brief(error)}. Give the model's tokenizer.json.") from None


def generation_settings(tokenizer: Path) -> dict[str, Any]:
    """Hugging Face keeps the start and stop tokens in a file beside the tokenizer."""
    path = tokenizer.with_name("generation_config.json")
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise BadInputError(f"{path} cannot be read: {brief(error)}. Download it again, or move it away.") from None
