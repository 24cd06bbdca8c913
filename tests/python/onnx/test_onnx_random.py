"""Seeded random graphs, with dynamic extents, against ONNX Runtime."""

import os

import numpy as np
import pytest

from graphs import Graph, compare, regions

SEEDS = int(os.environ.get("TILEFOLD_TEST_SEEDS", 120))
ACTIVATIONS = ["Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Elu", "Selu", "Softplus", "Mish"]
ACTIVATIONS += ["Gelu", "Erf", "Sin", "Cos", "Abs", "Neg", "Identity", "Softsign"]


class Dealer(Graph):
    """Each step takes a value and its channels, and gives the next. Values stay near 1, and no extent falls under 4."""

    def __init__(self, seed):
        super().__init__(seed)
        self.rank, self.channels = self.pick(1, 1, 2, 2, 3), self.pick(1, 3, 8, 20)
        self.spatial, self.growth = list(range(2, 2 + self.rank)), 0
        x, c = self.input(["n", self.channels, *"dhw"[: self.rank]]), self.channels
        steps = [self.convolve] * 3 + [self.activate, self.norm, self.pad, self.join, self.gate, self.upsample]
        steps += [self.residual, self.residual, self.halve, self.flip, self.pool, self.snake, self.tokens]
        self.values = []
        for step in [*(self.pick(*steps) for _ in range(self.pick(3, 6, 12))), self.widen, self.activate]:
            x, c = step(x, c)
            self.values.append(x)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def each(self, *choices):
        return [self.pick(*choices) for _ in range(self.rank)]

    def vector(self, c):
        return self.noise(c, *[1] * self.rank, scale=0.5)

    def convolve(self, x, c, out=None):
        out = out or self.pick(2, 6, 16, 24)
        groups = self.pick(1, 1, int(np.gcd(c, out)))
        kernel, dilations = self.each(1, 3, 3, 4), self.each(1, 1, 2)
        reach = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
        before = [self.pick(r // 2, r) for r in reach]
        pads = before + [r - b for r, b in zip(reach, before, strict=True)]
        return self.conv(x, (out, c // groups, *kernel), group=groups, dilations=dilations, pads=pads), out

    def widen(self, x, c):
        """A layer that is always worth claiming."""
        return self.op("ConvTranspose", x, self.noise(c, 5, *self.each(1, 2), scale=c**-0.5)), 5

    def activate(self, x, c):
        return self.op(self.pick(*ACTIVATIONS), x), c

    def norm(self, x, c):
        kind, vectors = self.pick(*range(5)), (self.noise(c), self.noise(c))
        if kind == 0:
            return self.op("BatchNormalization", x, *vectors, self.noise(c), 1 + self.noise(c) ** 2), c
        if kind == 1:
            return self.op("InstanceNormalization", x, *vectors, epsilon=0.1), c
        if kind == 2:
            groups = int(np.gcd(c, 4))
            y = self.op("Reshape", x, [0, groups, -1])
            y = self.op(
                "InstanceNormalization",
                y,
                self.pick(np.ones(groups), self.noise(groups)),
                np.zeros(groups),
                epsilon=0.1,
            )
            return self.op("Add", self.op("Reshape", y, self.op("Shape", x)), self.vector(c)), c
        axes = [1] if kind == 3 else self.spatial
        centred = self.op("Sub", x, self.op("ReduceMean", x, axes))
        squares = self.pick(lambda: self.op("Pow", centred, 2.0), lambda: self.op("Mul", centred, centred))()
        return self.op("Div", centred, self.op("Sqrt", self.op("Add", self.op("ReduceMean", squares, axes), 0.1))), c

    def pad(self, x, c):
        pads = [0, 0, *self.each(0, 1, 2), 0, 0, *self.each(0, 1, 3)]
        return self.op("Pad", x, pads, self.pick(0.0, 0.5), mode=self.pick("constant", "reflect", "edge", "wrap")), c

    def join(self, x, c):
        y, more = self.pick(self.convolve, self.activate)(x, c)
        return self.op("Concat", y, x, axis=1), c + more

    def gate(self, x, c):
        return self.op("Mul", x, self.op("Sigmoid", self.pick(x, self.op("GlobalAveragePool", x)))), c

    def residual(self, x, c):
        y, _ = self.convolve(*self.activate(x, c), out=c)
        y = self.op("Mul", y, self.pick(0.5, self.vector(c)))
        return self.op(self.pick("Add", "Add", "Sub", "Max"), y, self.pick(x, x, self.vector(c))), c

    def upsample(self, x, c):
        self.growth += self.rank
        if self.growth > 4:
            return self.activate(x, c)
        strides, kind = self.each(1, 2, 2, 3), self.pick(*range(3))
        if kind == 0:
            kernel = [stride + self.pick(0, 1, 2) for stride in strides]
            w = self.noise(c, 6, *kernel, scale=(2 * c) ** -0.5)
            return self.op("ConvTranspose", x, w, strides=strides, output_padding=[s - 1 for s in strides]), 6
        mode = {"coordinate_transformation_mode": self.pick("half_pixel", "asymmetric", "pytorch_half_pixel")}
        mode["nearest_mode"] = self.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        mode["mode"] = "nearest" if kind == 1 or self.rank == 1 else "linear"
        return self.op("Resize", x, "", np.array([1.0, 1.0, *strides]), **mode), c

    def halve(self, x, c):
        a, b = self.op("Split", self.convolve(x, c, out=12)[0], outputs=2, axis=1, num_outputs=2)
        return self.op("Mul", self.op("Tanh", a), b), 6

    def flip(self, x, c):
        return self.op("Slice", x, [-1], [-(2**62)], [self.pick(1, *self.spatial)], [-1]), c

    def pool(self, x, c):
        shape = {"kernel_shape": [3] * self.rank, "pads": [1] * 2 * self.rank}
        if self.pick(True, False):
            return self.op("MaxPool", x, **shape), c
        return self.op("AveragePool", x, count_include_pad=self.pick(0, 1), **shape), c

    def snake(self, x, c):
        wave = self.op("Pow", self.op("Sin", self.op("Mul", x, self.vector(c))), 2.0)
        return self.op("Add", x, self.op("Mul", self.vector(c), wave)), c

    def tokens(self, x, c):
        y = self.op("Transpose", self.op("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
        y = self.pick(
            lambda: self.op("Softmax", y), lambda: self.op("LayerNormalization", y, self.noise(c), epsilon=0.1)
        )()
        return self.op("Reshape", self.op("Transpose", y, perm=[0, 2, 1]), self.op("Shape", x)), c


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph_gives_what_onnx_runtime_gives(seed):
    g = Dealer(seed)
    model = g.model(*dict.fromkeys([g.values[-1], g.pick(*g.values)]))
    extents = [(4, 33, 300), (4, 9, 20), (4, 5, 7)][g.rank - 1]
    feeds = [[g.noise(batch, g.channels, *g.each(*extents))] for batch in (1, 2, 1)]
    assert regions(compare(model, *feeds, feeds[0])) >= 1
