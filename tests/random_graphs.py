"""Seeded chains of shape operators, written with the Shape-Gather-Concat idioms of PyTorch's exporter."""

import random

import numpy as np
import onnx
from onnx import helper

END = 2**63 - 1


class Chain:
    """`tame` keeps constants small, as in a real model: a bound of 9 could not be told from a traced length."""

    def __init__(self, seed, tame=False):
        self.random, self.tame = random.Random(seed), tame
        self.nodes, self.constants, self.data, self.x, self.rank = [], [], [], "x", 3
        for _ in range(self.random.randint(2, 6)):
            getattr(self, self.random.choice([name for name in dir(self) if name.startswith("step_")]))()
            self.data.append(self.x)
        self.x = self.op("Identity", self.x)

    def model(self, dims=("batch", "seq", 4), outputs=()):
        inputs = [helper.make_tensor_value_info("x", 1, dims)]
        results = [helper.make_tensor_value_info(self.x, 1, [None] * self.rank)]
        results += [helper.make_tensor_value_info(name, 1, None) for name in dict.fromkeys(outputs) if name != "x"]
        graph = helper.make_graph(self.nodes, "chain", inputs, results, self.constants)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])

    def op(self, kind, *operands, results=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(results)]
        operands = [self.tensor(operand) for operand in operands]
        self.nodes.append(helper.make_node(kind, operands, names, f"{kind}_{len(self.nodes)}", **attributes))
        return names[0] if results == 1 else names

    def tensor(self, value):
        if isinstance(value, str):
            return value
        values = np.asarray(value, np.float32 if isinstance(value, float) else np.int64)
        self.constants.append(onnx.numpy_helper.from_array(values, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def axis(self):
        return self.random.randrange(self.rank)

    def dim(self, axis, of=None):
        return self.op("Gather", self.op("Shape", of or self.x), [axis])

    def dims(self):
        return [self.dim(axis) for axis in range(self.rank)]

    def bound(self, axis):
        length = self.dim(axis)
        choices = [lambda: [self.random.randint(-2, 2)], lambda: length, lambda: self.op("Sub", length, [1])]
        choices.append(lambda: self.op("Div", length, [2]))
        if not self.tame:
            choices += [lambda: [self.random.randint(-9, 9)], lambda: self.op("Neg", self.dim(1, "x"))]
            choices += [lambda: self.op("Mod", length, [3]), lambda: self.op("Div", self.op("Sub", length, [5]), [2])]
        return self.random.choice(choices)()

    def step_slice(self):
        axis = self.axis()
        start, end = self.random.choice([([0], self.bound(axis)), (self.bound(axis), [END]), ([1], self.dim(axis))])
        if not self.tame and self.random.random() < 0.4:
            start, end = self.bound(axis), self.bound(axis)
        self.x = self.op(
            "Slice", self.x, start, end, [axis], [self.random.choice([1, 1, 1, 2] + [-1, -3] * (not self.tame))]
        )

    def step_flip(self):
        self.x = self.op("Slice", self.x, [-1], [-END], [self.axis()], [-1])

    def step_transpose(self):
        self.x = self.op("Transpose", self.x, perm=self.random.sample(range(self.rank), self.rank))

    def step_merge(self):
        if self.rank > 1:
            axis, dims = self.random.randrange(self.rank - 1), self.dims()
            dims[axis : axis + 2] = [self.random.choice([[-1], self.op("Mul", *dims[axis : axis + 2])])]
            self.x, self.rank = self.op("Reshape", self.x, self.op("Concat", *dims, axis=0), allowzero=1), self.rank - 1

    def step_flatten_and_back(self):
        flat = self.op("Tanh", self.op("Flatten", self.x, axis=self.axis()))
        self.x = self.op("Reshape", flat, self.op("Shape", self.x), allowzero=1)

    def step_expand(self):
        if self.rank < 4:
            axis = self.axis()
            target = self.op(
                "Concat",
                *[[-1]] * axis,
                self.random.choice([[3], self.dim(1, "x")]),
                *[[-1]] * (self.rank - axis),
                axis=0,
            )
            ones = self.op("ConstantOfShape", self.op("Shape", target), value=helper.make_tensor("one", 7, [1], [1]))
            target = self.op("Where", self.op("Equal", target, self.op("Mul", ones, -1)), ones, target)
            self.x, self.rank = self.op("Expand", self.op("Unsqueeze", self.x, [axis]), target), self.rank + 1

    def step_concat(self):
        self.x = self.op("Concat", self.x, self.op("Neg", self.x), axis=self.axis())

    def step_prepend_zeros(self):
        axis, dims = self.axis(), self.dims()
        dims[axis] = [1]
        self.x = self.op("Concat", self.op("ConstantOfShape", self.op("Concat", *dims, axis=0)), self.x, axis=axis)

    def step_pad(self):
        self.x = self.op("Pad", self.x, [self.random.choice([0, 0, 1]) for _ in range(2 * self.rank)])

    def step_tile(self):
        self.x = self.op("Tile", self.x, [self.random.choice([1, 1, 2]) for _ in range(self.rank)])

    def step_split(self):
        axis = self.axis()
        first = self.random.choice([[1], self.op("Div", self.dim(axis), [2])])
        sizes = self.op("Concat", first, self.op("Sub", self.dim(axis), first), axis=0)
        self.x = self.op("Concat", *self.op("Split", self.x, sizes, axis=axis, results=2)[::-1], axis=axis)

    def step_add_positions(self):
        axis = self.axis()
        steps = self.op("Cast", self.op("Range", 0, self.op("Squeeze", self.dim(axis)), 1), to=1)
        self.x = self.op("Add", self.x, self.op("Reshape", steps, [-1] + [1] * (self.rank - axis - 1)))

    def step_attend(self):
        if self.rank > 1:
            order = [*range(self.rank - 2), self.rank - 1, self.rank - 2]
            length = self.dim(self.rank - 2)
            ones = self.op(
                "ConstantOfShape",
                self.op("Concat", length, length, axis=0),
                value=helper.make_tensor("one", 1, [1], [1]),
            )
            scores = self.op("Tanh", self.op("MatMul", self.x, self.op("Transpose", self.x, perm=order)))
            self.x = self.op("MatMul", self.op("Mul", scores, self.op("Trilu", ones, upper=0)), self.x)

    def step_centre(self):
        self.x = self.op("Sub", self.x, self.op("ReduceMean", self.x, axes=[self.axis()]))

    def step_take_one(self):
        if self.rank > 1:
            axis = self.axis()
            index = self.random.choice([0, -1, self.op("Sub", self.op("Squeeze", self.dim(axis)), 1)])
            self.x, self.rank = self.op("Gather", self.x, index, axis=axis), self.rank - 1
