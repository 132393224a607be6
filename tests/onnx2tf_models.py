"""Small models for the onnx2tf route, by the pass that each needs. A weight is an array or a shape."""

import numpy as np

X = "g (float[n,m,4] x) => "
IMAGE = "g (float[n,4,m,m] x) => "
SEQUENCE = "g (float[m,n,4] x) => "
Y1, Y2, Y3, Y4 = (f"(float[{','.join('?' * rank)}] y)" for rank in (1, 2, 3, 4))


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def case(graph, opset=18, **weights):
    return graph, opset, weights


def resized(attributes, scales=(1, 1, 2, 1.5)):
    return case(f"{IMAGE}{Y4} {{ y = Resize<{attributes}>(x, , s) }}", 19, s=floats(*scales))


def padded(mode):
    return case(f'{X}{Y3} {{ y = Pad<mode="{mode}">(x, p) }}', 19, p=ints(0, 1, 2, 0, 1, 1))


ZERO, ONE = np.int64(0), np.int64(1)
LENGTH = "s = Shape(x) length = Gather(s, one)"
MODELS = {
    "layers": {
        "layer norm": case(
            f"{X}{Y3} {{ w = ReduceMean<keepdims=0>(x, k) y = LayerNormalization<axis=-2>(x, w) }}", k=ints(0)
        ),
        "instance norm": case(f"{IMAGE}{Y4} {{ y = InstanceNormalization(x, w, b) }}", w=(4,), b=(4,)),
        "batch norm": case(
            f"{IMAGE}{Y4} {{ y = BatchNormalization(x, w, b, u, v) }}", w=(4,), b=(4,), u=(4,), v=floats(1, 2, 3, 4)
        ),
        "group norm": case(f"{IMAGE}{Y4} {{ y = GroupNormalization<num_groups=2>(x, w, b) }}", 21, w=(4,), b=(4,)),
        "gemm": case(
            "g (float[n,4] x) => (float[?,?] y) { y = Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, b) }", w=(3, 4), b=(3,)
        ),
        "einsum": case(f'{X}{Y3} {{ y = Einsum<equation="bqd,bkd,de->ekq">(x, x, w) }}', w=(4, 3)),
        "einsum of any rank": case(f'{X}{Y3} {{ y = Einsum<equation="...d,ed">(x, w) }}', w=(3, 4)),
        "activations": case(
            f'{X}{Y3} {{ a = PRelu(x, w) b = Gelu<approximate="tanh">(a) c = Softplus(b) d = HardSwish(c) e = Elu(x) '
            "f = Mish(x) g = Mean(d, e, f) h = Clip(g, , top) y = LogSoftmax<axis=1>(h) }",
            20,
            w=(4,),
            top=np.float32(1),
        ),
        "norms": case(
            f"{IMAGE}{Y4} {{ a = LpNormalization<axis=1>(x) b = GlobalMaxPool(a) c = GlobalAveragePool(x) "
            f"y = Add(b, c) }}"
        ),
    },
    "indexing": {
        "trilu": case(f"{X}{Y3} {{ {LENGTH} k = Sub(one, length) y = Trilu(x, k) }}", one=ONE),
        "part of a shape": case(f"{X}(int64[2] y) {{ y = Shape<start=1>(x) }}"),
        "split": case(f"{X}(float[?,?,?] y, float[?,?,?] z) {{ y, z = Split<axis=1, num_outputs=2>(x) }}"),
        "tile": case(f"{X}{Y3} {{ s = Shape(x) y = Tile(x, s) }}"),
        "flatten": case(f"{X}{Y2} {{ y = Flatten<axis=2>(x) }}"),
        "gather elements": case(f"{X}{Y3} {{ i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, i) }}"),
        "gather nd": case(
            f"{X}{Y2} {{ i = ArgMax<axis=1, keepdims=0>(x) j = Gather<axis=1>(i, k) "
            f"y = GatherND<batch_dims=1>(x, j) }}",
            k=ints(0),
        ),
        "scatter nd": case(
            f"{X}{Y3} {{ u = Gather(x, k) v = Neg(u) y = ScatterND(x, i, v) }}", k=ints(0), i=ints([-1])
        ),
        "scatter elements": case(
            f"{X}{Y3} {{ i = ArgMax<axis=1>(x) u = ReduceMin(x, a) y = ScatterElements<axis=1>(x, i, u) }}", a=ints(1)
        ),
        "one hot": case(
            f"{X}{Y3} {{ i = ArgMax<axis=2, keepdims=0>(x) y = OneHot<axis=1>(i, d, v) }}",
            d=np.int64(4),
            v=floats(-1, 3),
        ),
        "computed padding": case(
            f"{X}{Y3} {{ s = Shape(x) p = Concat<axis=0>(s, q) y = Pad(x, p, v) }}", q=ints(0, -1, 0), v=np.float32(2)
        ),
        **{f"{mode} padding": padded(mode) for mode in ("constant", "reflect", "edge", "wrap")},
        "blocks": case(
            f'{IMAGE}{Y4} {{ a = DepthToSpace<blocksize=2, mode="CRD">(x) b = SpaceToDepth<blocksize=2>(a) '
            f"y = DepthToSpace<blocksize=2>(b) }}"
        ),
    },
    "windows": {
        "max pool": case(
            f"{IMAGE}{Y4} {{ y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(x) }}"
        ),
        "average pool": case(
            f'{IMAGE}{Y4} {{ y = AveragePool<kernel_shape=[3,2], strides=[2,1], auto_pad="SAME_LOWER">(x) }}'
        ),
        "padding that counts": case(
            f"{IMAGE}{Y4} {{ y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x) }}"
        ),
        "nearest": resized('mode="nearest"'),
        "linear": resized('mode="linear", coordinate_transformation_mode="align_corners"'),
        "cubic": resized('mode="cubic", exclude_outside=1', (1, 1, 2, 2)),
        "same padding": case(f'{IMAGE}{Y4} {{ y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w) }}', w=(3, 4, 3, 3)),
        "transposed": case(
            f"{IMAGE}{Y4} {{ "
            f"y = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,0], group=2>(x, w, b) }}",
            w=(4, 3, 3, 2),
            b=(6,),
        ),
        "depthwise in one axis": case(
            f"g (float[n,4,m] x) => {Y3} {{ y = Conv<group=4, pads=[2,0], strides=[2]>(x, w) }}", w=(8, 1, 3)
        ),
    },
    "empty inputs": {
        "a batch before a convolution": case(
            "g (float[n,4,m] x) => (float[n,4,?] y) { y = Conv<group=2, pads=[4,4]>(x, w) }", w=(4, 2, 8)
        ),
    },
    "convolutions": {
        "residual": case(
            f"{IMAGE}{Y4} {{ a = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(a) c = Conv<pads=[1,1,1,1]>(r, w) "
            f"d = Add(c, r) y = Add(d, x) }}",
            w=(4, 4, 3, 3),
            b=(4,),
        ),
        "every dim alike": case(
            f"g (float[1,4,4,4] x) => {Y4} {{ a = Conv<pads=[1,1,1,1]>(x, w) b = Mul(a, v) "
            f"y = Conv<pads=[1,1,1,1]>(b, w) }}",
            w=(4, 4, 3, 3),
            v=(1, 4, 1, 1),
        ),
        "grouped and dilated": case(
            f"{IMAGE}{Y4} {{ a = Conv<group=2, dilations=[2,2], pads=[2,2,2,2]>(x, w) "
            f"y = Conv<group=4, dilations=[2,2], pads=[2,2,2,2]>(a, v) }}",
            w=(4, 2, 3, 3),
            v=(4, 1, 3, 3),
        ),
        "three axes": case("g (float[n,4,m,2,m] x) => (float[?,?,?,?,?] y) { y = Conv(x, w) }", w=(3, 4, 1, 2, 2)),
    },
    "quantised operators": {
        "activations by axis": case(
            f"{X}{Y3} {{ q = QuantizeLinear<axis=2>(x, s, z) y = DequantizeLinear<axis=2>(q, s, z) }}",
            s=floats(0.25, 0.5, 1, 2),
            z=np.arange(4, dtype=np.uint8),
        ),
        "blocks of weights": case(
            f"{X}{Y3} {{ w = DequantizeLinear<axis=0, block_size=2>(q, s) y = MatMul(x, w) }}",
            21,
            q=np.arange(-6, 6, dtype=np.int8).reshape(4, 3),
            s=(2, 3),
        ),
        "integer product": case(
            f"{X}(int32[?,?,?] y) {{ q = QuantizeLinear(x, s, z) y = MatMulInteger(q, w, z) }}",
            s=np.float32(0.25),
            z=np.uint8(9),
            w=np.arange(12, dtype=np.uint8).reshape(4, 3),
        ),
    },
    "integer operators": {
        "sum": case(
            f"{X}{Y3} {{ q = QuantizeLinear(x, s, z) r = QLinearMatMul(q, s, z, w, s, z, t, z) "
            f"y = DequantizeLinear(r, t, z) }}",
            s=np.float32(0.25),
            t=np.float32(0.0625),
            z=np.uint8(100),
            w=np.arange(94, 106, dtype=np.uint8).reshape(4, 3),
        ),
    },
    "recurrent layers": {
        "lstm": case(
            f"{SEQUENCE}(float[?,?,?,?] y, float[?,?,?] h, float[?,?,?] c) {{ "
            'y, h, c = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, b, , , , p) }',
            w=(2, 12, 4),
            r=(2, 12, 3),
            b=(2, 24),
            p=(2, 9),
        ),
        "gru with lengths": case(
            f"{SEQUENCE}(float[?,?,?,?] y, float[?,?,?] h) {{ i = ArgMax<axis=0, keepdims=0>(x) "
            "j = Gather<axis=1>(i, one) k = Add(j, one) "
            'l = Cast<to=6>(k) y, h = GRU<hidden_size=3, direction="reverse">(x, w, r, b, l) }',
            w=(1, 9, 4),
            r=(1, 9, 3),
            b=(1, 18),
            one=ONE,
        ),
        "rnn": case(
            f"{SEQUENCE}{Y3} {{ , y = RNN<hidden_size=3, clip=0.5>(x, w, r) }}".replace("{ , y", "{ rows, y"),
            w=(1, 3, 4),
            r=(1, 3, 3),
        ),
    },
    "control flow": {
        "a branch that would fail": case(
            f"{X}{Y2} {{ {LENGTH} long = Greater(length, six) y = If(long) <then_branch = a () => (float[?,?] p) {{ "
            f"p = Gather<axis=1>(x, six) }}, "
            "else_branch = b () => (float[?,?] q) { q = Gather<axis=1>(x, zero) }> }",
            one=ONE,
            zero=ZERO,
            six=np.int64(6),
        ),
        "a mask expanded in a branch": case(
            f"{X}{Y3} {{ {LENGTH} long = Greater(length, six) y = If(long) <then_branch = a () => (float[?,?,?] p) {{ "
            "first = Gather<axis=1>(x, start) shape = Shape(x) p = Expand(first, shape) }, "
            "else_branch = b () => (float[?,?,?] q) { q = Neg(x) }> }",
            one=ONE,
            start=ints(0),
            six=np.int64(6),
        ),
        "stacked rows": case(
            f"{X}(float[?,?] y, float[?,?,?] z) {{ {LENGTH} first = Gather<axis=1>(x, zero) "
            "y, z = Loop(length, , first) "
            "<body = b (int64 i, bool c, float[?,?] sum) => (bool d, float[?,?] next, float[?,?] row) { "
            "d = Identity(c) a = Gather<axis=1>(x, i) next = Add(sum, a) row = MatMul(next, w) }> }",
            one=ONE,
            zero=ZERO,
            w=(4, 3),
        ),
    },
    "closed loops": {
        "nested": case(
            f"{X}{Y3} {{ {LENGTH} y = Loop(length, , x) "
            f"<body = b (int64 i, bool c, float[?,?,?] u) => (bool d, float[?,?,?] v) {{ "
            "d = Identity(c) v = Loop(i, , u) "
            "<body = e (int64 j, bool f, float[?,?,?] p) => (bool h, float[?,?,?] q) { "
            "h = Identity(f) r = Add(p, x) t = Reshape(r, s) q = Tanh(t) }> }> }",
            one=ONE,
        ),
    },
    "slices": {
        "from the end": case(f"{X}{Y3} {{ y = Slice(x, a, b, c) }}", a=ints(-3), b=ints(-1), c=ints(1)),
        "reversed": case(
            f"{X}{Y3} {{ y = Slice(x, a, b, c, d) }}", a=ints(-1, -1), b=ints(-(2**63), 0), c=ints(1, 2), d=ints(-2, -1)
        ),
        "of a constant": case(
            f"{X}{Y3} {{ e = Shape<start=1, end=2>(x) p = Slice(w, a, e, c) y = Add(x, p) }}",
            w=(1, 16, 4),
            a=ints(0),
            c=ints(1),
        ),
        "by data": case(
            f"{X}{Y3} {{ a = ReduceMin<keepdims=0>(x) b = Cast<to=7>(a) s = Unsqueeze(b, z) y = Slice(x, s, e, c) }}",
            z=ints(0),
            e=ints(99),
            c=ints(1),
        ),
    },
    "core forms": {
        "several new axes": case(f"{X}(float[?,?,?,?,?] y) {{ y = Unsqueeze(x, a) }}", a=ints(-1, 1)),
        "negative indices": case(f"{X}{Y4} {{ y = Gather<axis=1>(x, i) }}", i=ints([-1, 0], [1, -2])),
        "a constant beside": case(f"g (float[1,m,4] x) => {Y3} {{ y = Concat<axis=1>(w, x) }}", w=(1, 4, 4)),
        "operands that look transposed": case(f"g (float[n,1,4] x, float[n,4,4] z) => {Y3} {{ y = Sub(x, z) }}"),
        "no axes": case(f"{X}(float y) {{ y = ReduceSum<keepdims=0>(x, a) }}", a=ints()),
        "static booleans": case("g (bool[1,3,1] x, bool[1,3,3] z) => (bool[1,3,3] y) { y = And(x, z) }"),
    },
    "arithmetic": {
        "remainder": case(f"{X}{Y3} {{ y = Mod<fmod=1>(x, d) }}", d=np.float32(0.75)),
        "large quotient": case(
            f"{X}(int64[?,?,?] y) {{ a = Cast<to=7>(x) b = Mul(a, k) c = Add(b, d) y = Div(c, d) }}",
            k=np.int64(10**15 + 1),
            d=np.int64(-7),
        ),
    },
    "float32": {
        "double": case(
            f"{X}{Y3} {{ a = Cast<to=11>(x) b = Max(a, w) y = Cast<to=1>(b) }}", w=np.array([0.1, 0.2, 0.3, 0.4])
        ),
    },
    "declared shapes": {
        "an output that is used": case(
            "g (float[1,m,m] x) => (float[1,m,m] y, float[1,m,m] z) { y = Relu(x) z = Softmax<axis=1>(y) }"
        ),
        "scalar input": case(
            f"g (float[n,m,4] x, bool z) => (int64[?] y) {{ a = Cast<to=7>(z) {LENGTH} y = Range(a, length, one) }}",
            one=ONE,
        ),
    },
    "constants": {
        "expanded": case(f"{X}{Y3} {{ s = Shape(x) y = Expand(w, s) }}", w=(1, 1, 4)),
        "filled": case(
            f"{X}{Y3} {{ s = Shape(x) c = ConstantOfShape<value=float[1] {{2}}>(s) y = CumSum(c, one) }}", one=ONE
        ),
        "merged": case(f"{X}{Y3} {{ a = Mul(x, w) b = Div(w, a) c = Sub(b, w) y = Sub(w, c) }}", w=floats(1, 2, 3, 4)),
    },
    "types": {
        "names": case(
            f'{X}(int64[3] y) {{ "/a:0" = Relu(x) "b c" = NonZero("/a:0") t = Shape("b c") u = Concat<axis=0>(t, k) '
            f"y = Abs(u) }}",
            k=ints(-1),
        ),
    },
    "LiteRT's operators": {
        "erf": case(
            f"{X}{Y3} {{ a = Erf(x) b = Sinh(a) c = Cosh(b) d = Acosh(c) e = Tan(a) f = Asinh(e) y = Add(d, f) }}"
        ),
        "scatter over infinities": case(
            f"{X}{Y3} {{ a = Add(x, low) b = Add(a, low) i = ArgMax<axis=1>(x) u = ReduceMin(x, k) "
            f"c = ScatterElements<axis=1>(b, i, u) y = Exp(c) }}",
            k=ints(1),
            low=np.finfo(np.float32).min,
        ),
    },
    "LiteRT's broadcasts": {
        "gate of its own": case(
            f"g (float[n,m,8] x, float[n,1,8] z) => {Y3} {{ t = Tanh(x) s = Sigmoid(z) p = Mul(s, t) y = Tanh(p) }}"
        ),
        "gate": case(f"{X}{Y3} {{ a = ReduceMean(x, k) b = Sigmoid(a) c = Mul(x, b) y = Tanh(c) }}", k=ints(1)),
    },
    "LiteRT's copies": {
        "caches": case(
            """g (float[m,4,n,16] keys, float[m,4,n,16] values, float[m,4,m,16] x) => (float[m,4,m,16] y) {
            k = Tanh(x) v = Sigmoid(x) ks = Concat<axis=2>(keys, k) vs = Concat<axis=2>(values, v)
            t = Transpose<perm=[0,1,3,2]>(ks) s = MatMul(x, t) h = Mul(s, half) p = Softmax(h) a = MatMul(p, vs)
            c = CumSum(a, zero) u = MatMul(c, w) e = Tanh(u) y = MatMul(e, back) }""",
            half=np.float32(0.5),
            zero=ZERO,
            w=(16, 64),
            back=(64, 16),
        ),
    },
    "LiteRT's outputs": {
        "empty range": case(f"{X}(int64[?] y) {{ {LENGTH} y = Range(four, length, one) }}", one=ONE, four=np.int64(4)),
    },
    "LiteRT's transposes": {
        "channels last": case(
            f"g (float[n,m,m,4] x) => {Y4} {{ t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w) }}", w=(3, 4, 1, 1)
        ),
    },
}
