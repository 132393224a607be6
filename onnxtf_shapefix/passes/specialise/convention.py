"""How a runtime calls a static file. It is the only difference between the formats that hold one."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Convention:
    # On a CPU, each signature keeps a packed copy of the weights, and a longer chunk is no faster for each token.
    default_chunks: tuple[int, ...] = (32,)
    extra_chunks: tuple[int, ...] = ()  # prefill signatures that are written whatever --static-lengths says
    pads_every_chunk: bool = False  # the caller reads a whole prompt by prefill signatures, and pads them as it likes
    other_outputs: bool = True  # a decoder gives its outputs besides logits and states
    own_embeddings: bool = True  # a decoder that takes ids and embeddings keeps both inputs
    returns_whole_caches: bool = True  # if not, a signature returns the new entries, and the caller writes them in
    # Of a cache that is returned whole, in a step on a CPU. LiteRT.js 2.5.3 has miscomputed a file with such sizes.
    attends_to_filled_part: bool = False
    updates_in_place: bool = False  # the runtime gives a state's input and its output the same memory
    has_check: bool = False  # the runtime does not report a failed call, so each signature returns a check value
    for_browser: bool = False  # it runs on wasm, whose heap and kernels limit the choices
