"""Seeded random programs with autograd on, for the tensors that a training call keeps channels-last.

They take the steps of programs.py. A program looks at a tensor's strides only now and then, since that restores it.
"""

import contextlib
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from programs import MOST_ELEMENTS, Program, memory_groups, scripted

CHANNELS = (1, 4, 8)


class Flat(torch.autograd.Function):
    """It notes the layouts that a native kernel would meet."""

    @staticmethod
    def forward(ctx, x, note):
        ctx.save_for_backward(x)
        ctx.note = note
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        ctx.note(dy, x)
        return dy * x.cos(), None


flat = Flat.apply  # as libraries bind it, before any model runs


class TrainingProgram(Program):
    def __init__(self, seed):
        super().__init__(seed)
        self.rank, self.layers = random.Random(seed).choice((1, 2, 2, 2, 3)), nn.ModuleDict()
        dice = random.Random(-seed)
        torch.manual_seed(seed)
        for inputs in CHANNELS:
            for name, outputs in enumerate((inputs, inputs, 4, dice.choice(CHANNELS))):
                kernel, stride = dice.choice(((1, 1), (3, 1), (3, 1), (3, 2)))
                kind, options = "Conv", {"padding_mode": dice.choice(("zeros",) * 4 + ("replicate", "circular"))}
                if dice.random() < 0.2:
                    kind, options = "ConvTranspose", {}
                layer = getattr(nn, f"{kind}{self.rank}d")(inputs, outputs, kernel, stride, kernel // 2, **options)
                if self.rank == 2 and dice.random() < 0.05:
                    layer.to(memory_format=torch.channels_last)
                self.layers[f"{inputs}_{name}"] = layer

    def example(self):
        dice = random.Random(-self.seed)
        shape = dice.choice((1, 2)), dice.choice(CHANNELS), *(dice.choice((1, 2, 4, 5, 6)) for _ in range(self.rank))
        x = torch.randn(shape, generator=torch.Generator().manual_seed(self.seed)).to(self.pool)
        return (x.movedim(1, -1).contiguous().movedim(-1, 1) if dice.random() < 0.1 else x).requires_grad_()

    def forward(self, x):
        dice = self.dice = random.Random(self.seed)
        self.values, self.seen, self.gradients = [x, self.convolve(x)], [], {}
        steps = [self.convolve] * 4 + [self.arithmetic, self.activation, self.usual] * 2
        steps += [self.in_place, self.view, self.index_map, self.norm, self.reduce, self.join, self.outside, self.copy]
        for self.at in range(dice.randint(2, 14)):
            x = self.values[-1] if dice.random() < 0.65 else dice.choice(self.values)
            try:
                y = (step := dice.choice(steps))(x)
            except (RuntimeError, ValueError, IndexError, KeyError) as error:
                self.seen.append(type(error))
                continue
            self.seen.append((step.__name__, y.shape, y.dtype, y is x))
            if 3 <= y.dim() <= 5 and 0 < y.numel() <= MOST_ELEMENTS:
                self.values.append(y)
            if dice.random() < 0.15:
                self.look(dice.choice(self.values))
            if dice.random() < 0.5 and len(self.values) > 2:
                del self.values[dice.randrange(len(self.values) - 1)]
        return self.values

    def noter(self, kind):
        key = self.at, kind
        return lambda dy, *saved: self.gradients.update({key: (dy.detach().clone(), dy.is_contiguous(), saved)})

    def look(self, x):
        if x.requires_grad and self.dice.random() < 0.6:
            with contextlib.suppress(RuntimeError):
                if x._version == 0 or x.grad_fn:  # which raises for a stale view, where a hook would crash PyTorch
                    x.register_hook(self.noter("hook"))
        else:
            self.seen.append((x.stride(), x._version))

    def weights(self, *shape):
        return super().weights(*shape).clone()

    def partner(self, x):
        if self.dice.random() < 0.2:
            return self.weights(*(n if self.dice.random() < 0.8 else 1 for n in x.shape))
        return super().partner(x)

    def convolve(self, x):
        if x.dim() != self.rank + 2:
            raise IndexError
        return self.layers[f"{x.shape[1]}_{self.dice.randrange(4)}"](x)

    def norm(self, x):
        """On the CPU, PyTorch's channels-last group norm crashes unless its input has a gradient."""
        return super().norm(x if x.requires_grad else x.contiguous())

    def usual(self, x):
        """What most models do, and some of it in place."""
        other, rank = self.partner(x), x.dim() - 2
        return self.any(
            lambda: F.relu(x + 0.1, inplace=True),
            lambda: (x * 0.5).__iadd__(other),
            lambda: F.leaky_relu(self.convolve(x), 0.1, True),
            lambda: other + self.convolve(x),
            lambda: torch.cat([self.any(x, other), self.convolve(x)], 1),
            lambda: F.batch_norm(x, None, None, self.weights(x.shape[1]), None, True, eps=0.3),
            lambda: getattr(F, f"dropout{rank}d")(x, 0.3),
            lambda: getattr(F, f"max_pool{rank}d")(x, 2, return_indices=True)[0],
        )()

    def outside(self, x):
        def without_gradient():
            with torch.no_grad():
                return x.cos()

        def behind_autograds_back():
            y = x.tanh()
            y.data.mul_(0.5)
            return y

        def block(x):
            return self.layers[f"{x.shape[1]}_0"](x).tanh().mul(2).sin()

        return self.any(
            lambda: x.softmax(1),
            lambda: x + torch.randn_like(x) / 4,
            lambda: F.dropout(x, 0.3),
            lambda: scripted(x),
            lambda: flat(x, self.noter("function")),
            lambda: checkpoint(block, x, use_reentrant=self.any(False, True)) if x.dim() == self.rank + 2 else x,
            lambda: nn.Parameter(x, False).data,
            lambda: x.as_subclass(torch.Tensor),
            without_gradient,
            behind_autograds_back,
        )()


def _run(model, seed):
    x = model.example()
    torch.manual_seed(seed)
    values = model(x)
    x.register_hook(model.noter("input"))
    generator = torch.Generator().manual_seed(seed)
    with contextlib.suppress(RuntimeError):  # as where a saved tensor has been changed in place
        sum((y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in values).backward()
        return values, [x.grad, *(each.grad for each in model.parameters())]
    return values, None


def _assert_near(a, b, seed):
    assert (a is None) == (b is None), f"seed {seed}"
    assert a is None or (a.detach() - b.detach()).abs().max() <= 5e-5 * max(1, b.detach().abs().max()), f"seed {seed}"


def check(seed, convert, device):
    theirs, ours = TrainingProgram(seed).to(device), convert(TrainingProgram(seed).to(device))
    (wanted, expected), (got, gradients) = _run(theirs, seed), _run(ours, seed)
    assert ours.seen == theirs.seen, f"seed {seed}"
    assert [(type(y), y.stride()) for y in got] == [(type(y), y.stride()) for y in wanted], f"seed {seed}"
    assert memory_groups(got) == memory_groups(wanted), f"seed {seed}"
    assert gradients or not expected, f"seed {seed}"
    for a, b in zip(got + gradients, wanted + expected, strict=True) if expected else zip(got, wanted, strict=True):
        _assert_near(a, b, seed)
    for key, (dy, is_contiguous, saved) in theirs.gradients.items() if expected else ():
        _assert_near(ours.gradients[key][0], dy, seed)
        assert ours.gradients[key][1] or not is_contiguous, f"seed {seed}: {key}"
        assert [each.stride() for each in ours.gradients[key][2]] == [each.stride() for each in saved], f"seed {seed}"
