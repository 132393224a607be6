"""Which outputs a model's noise reaches, and which inputs turn it off."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import READS_SHAPE, Flow
from ...ir.model import producer
from ...ir.operators import Trait, has
from ..probes.plan import Probe

# An input, and the one element of it that is meant, if any.
Gain = tuple[str, int | None]


class NoiseReach:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._draws = [node.outputs[0] for node in flow.nodes if has(node, Trait.RANDOM)]
        self.gains: set[Gain] = set()
        self.noisy = self._outputs(silenced=False)
        self.noisy_when_silenced = self._outputs(silenced=True)

    def _outputs(self, silenced: bool) -> dict[str, bool]:
        """For each output that the noise reaches, whether its shape may vary with the noise too."""
        flow = self.flow

        def passes(node: gs.Node, index: int) -> bool:
            if silenced and node.op == "Mul" and (gain := self._gain(node.inputs[1 - index])):
                self.gains.add(gain)
                return False
            return node.op not in READS_SHAPE or not flow.has_known_shape(node.inputs[index])

        reached = flow.downstream(self._draws, passes)
        return {t.name: not flow.has_known_shape(t) for t in flow.graph.outputs if t.name in reached}

    def _gain(self, tensor: gs.Tensor) -> Gain | None:
        """The real input that this factor is, or is taken from."""
        flow, element = self.flow, None
        while (node := producer(tensor)) is not None:
            if node.op == "Gather" and (index := flow.analysis.info(node.inputs[1]).constant) is not None:
                is_direct = not node.inputs[0].inputs and len(flow.analysis.info(node.inputs[0]).shape or ()) == 1
                element = int(index.item()) if is_direct and index.size == 1 else None
            elif node.op != "Split" and (not has(node, Trait.REARRANGES) or node.op == "Pad"):
                return None
            tensor = node.inputs[0]
        return (tensor.name, element) if tensor.name in flow.analysis.dims.shapes and flow.is_real(tensor) else None

    def can_be_silenced(self) -> bool:
        return len(self.noisy_when_silenced) < len(self.noisy)

    def silenced(self, probe: Probe) -> Probe:
        feed = {name: values.copy() for name, values in probe.feed.items()}
        for name, element in self.gains:
            feed[name][... if element is None else element] = 0
        return probe.variation("noise scaled to 0", feed)

    def noisy_at(self, probe: Probe) -> dict[str, bool]:
        gains = (probe.feed[name][... if element is None else element] for name, element in self.gains)
        return self.noisy if not probe.feed or any(map(np.any, gains)) else self.noisy_when_silenced
