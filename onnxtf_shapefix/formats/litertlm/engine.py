"""Run a bundle in LiteRT-LM's engine. The engine takes and gives text, never ids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import litert_lm

from ...errors import BadInputError, brief
from ...options import Options
from ...runtime.native_log import native_log
from ...runtime.runner import Interface, NotInstalledError
from ...system.resources import usable_cpus

_NO_CACHE_FILE = ":nocache"  # or the engine writes its packed weights beside the bundle
_MANY_TOKENS = 1 << 10  # the engine samples only among its top k
_GREEDY = litert_lm.SamplerConfig(top_k=1)


class CpuEngine:
    interface = Interface({}, {})

    def __init__(self, path: Path, options: Options) -> None:
        self.engine = self._open(path)

    def _open(self, path: Path) -> Any:
        backend = litert_lm.Backend.CPU(thread_count=min(usable_cpus(), 8))
        return litert_lm.Engine(str(path), backend=backend, cache_dir=_NO_CACHE_FILE)

    def generate(self, parts: Sequence[str], count: int) -> str:
        """Read the parts of a prompt one after another, and decode greedily."""
        with self.session_after(parts, sampler_config=_GREEDY, max_output_tokens=count) as session:
            return str(session.run_decode().texts[0])

    def score(self, parts: Sequence[str], continuation: str) -> list[float]:
        """The log-probability of each token of the continuation."""
        with self.session_after(parts) as session:
            return list(session.run_text_scoring([continuation], store_token_lengths=True).token_scores[0])

    def first_turn(self, messages: Sequence[Mapping[str, str]]) -> tuple[str, list[int]]:
        """The text that a conversation reads for these messages, and its tokens."""
        with self.engine.create_conversation(messages=messages[:-1]) as conversation:
            text = conversation.render_message_to_string(messages[-1])
        return text, self.tokenize(text)

    def tokenize(self, text: str) -> list[int]:
        """The tokens that the model gets for a text."""
        start = self.engine.bos_token_id
        return [*([] if start is None else [start]), *self.engine.tokenize(text)]

    def stop_tokens(self) -> list[list[int]]:
        return list(self.engine.eos_token_ids)

    def session_after(self, parts: Sequence[str], **settings: Any) -> Any:
        session = self.engine.create_session(apply_prompt_template=False, **settings)
        for part in parts:
            session.run_prefill([part])
        return session


class GpuEngine(CpuEngine):
    def _open(self, path: Path) -> Any:
        try:
            with native_log() as log:
                return litert_lm.Engine(str(path), backend=litert_lm.Backend.GPU(), cache_dir=_NO_CACHE_FILE)
        except RuntimeError as error:
            if "Selected adapter" not in log.text:
                raise NotInstalledError("it found no Vulkan driver that it can use") from None
            raise NotInstalledError(f"its GPU backend refuses this file ({log.first_error or brief(error)})") from None


def stream_reply(
    path: Path,
    prompt: str,
    *,
    raw: bool = False,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
) -> Iterator[str]:
    """Yield the pieces of the answer to a prompt, or with `raw` of its continuation."""
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.SILENT)
    sampler = litert_lm.SamplerConfig(top_k=_MANY_TOKENS, top_p=top_p, temperature=temperature, seed=seed)
    settings = {"sampler_config": sampler if temperature else _GREEDY, "max_output_tokens": max_tokens}
    try:
        runner = CpuEngine(path, Options())
    except RuntimeError as error:
        raise BadInputError(f"LiteRT-LM cannot load {path}: {brief(error)}. Convert the model again.") from None
    try:
        if raw:
            with runner.session_after([prompt], **settings) as session:
                yield from (response.texts[0] for response in session.run_decode_async())
        else:
            with runner.engine.create_conversation(system_message=system, **settings) as conversation:
                yield from map(str, conversation.send_message_async(prompt))
    except RuntimeError as error:
        raise BadInputError(
            f"LiteRT-LM cannot read this prompt of {len(runner.tokenize(prompt))} tokens: {brief(error)}. "
            "If it fills the cache, shorten it, or convert with a larger --cache-length."
        ) from None
