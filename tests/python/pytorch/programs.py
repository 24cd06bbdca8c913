"""Seeded random programs of PyTorch calls, as a model's forward might make them.

A program draws each step from its own generator and from the shapes that it has, so it makes the same calls whether or
not it is converted. Values stay near 1, and depend smoothly on the input.
"""

import contextlib
import math
import random
import threading

import torch
from torch import nn
from torch.nn import functional as F

MOST_ELEMENTS = 6000


@getattr(torch.jit, "script", lambda function: function)  # later releases of PyTorch have no TorchScript
def scripted(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, -1).tanh().transpose(0, -1) + 1


class Passing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, doubles):
        return x * 2 if doubles else x


class Program(nn.Module):
    def __init__(self, seed, convolves=True):
        super().__init__()
        self.seed, self.convolves = seed, convolves
        self.pool = nn.Parameter(torch.randn(4000, 1, 1, generator=torch.Generator().manual_seed(seed)))
        self.kept = []

    def example(self):
        dice = random.Random(-self.seed)
        shape = [
            dice.choice((1, 2)),
            dice.choice((1, 4, 8, 16)),
            *(dice.choice((1, 2, 4, 6, 7)) for _ in range(dice.randint(1, 3))),
        ]
        x = torch.randn(shape, generator=torch.Generator().manual_seed(self.seed)).to(self.pool)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if dice.random() < 0.4 else x

    def weights(self, *shape):
        first = self.dice.randrange(3) * 4 + (self.dice.random() < 0.1)
        return self.pool.view(-1)[first : first + torch.Size(shape).numel()].view(shape)

    def forward(self, x):
        dice = self.dice = random.Random(self.seed)
        self.values, self.seen = [x, *self.kept], []
        with contextlib.suppress(RuntimeError):
            self.values.append(self.convolve(x) if self.convolves else F.interpolate(x, scale_factor=1))
        steps = [self.convolve] * 3 * self.convolves + [self.arithmetic, self.in_place, self.view, self.index_map] * 2
        steps += [self.activation, self.norm, self.reduce, self.join, self.outside, self.copy]
        for _ in range(dice.randint(2, 14)):
            x = self.values[-1] if dice.random() < 0.65 else dice.choice(self.values)
            with contextlib.ExitStack() as stack:
                if dice.random() < 0.03:
                    stack.enter_context(torch.enable_grad() if dice.random() < 0.5 else torch.device(x.device))
                try:
                    y = (step := dice.choice(steps))(x)
                except (RuntimeError, ValueError, IndexError) as error:
                    assert "tilefold" not in str(error)
                    self.seen.append(type(error))
                    continue
            self.seen.append(
                (
                    step.__name__,
                    y.shape,
                    y.dtype,
                    y is x,
                    [s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1],
                )
            )
            if 3 <= y.dim() <= 5 and 0 < y.numel() <= MOST_ELEMENTS:
                self.values.append(y.detach() if y.requires_grad else y)
            if dice.random() < 0.4 and len(self.values) > 2:
                del self.values[dice.randrange(len(self.values) - 1)]
        self.kept = [each for each in self.values[1:] if dice.random() < 0.1]
        return self.values, self.seen

    def any(self, *choices):
        return self.dice.choice(choices)

    def axis(self, x):
        return self.dice.randrange(-x.dim(), x.dim())

    def partner(self, x):
        alike = [each for each in self.values if each.shape == x.shape]
        if self.dice.random() < 0.6 and alike:
            return self.dice.choice(alike)
        return self.weights(*(n if i == 1 or self.dice.random() < 0.2 else 1 for i, n in enumerate(x.shape))).detach()

    def convolve(self, x):
        rank, inputs, kernel = x.dim() - 2, x.shape[1], self.any(1, 3)
        outputs, kernels = self.any(inputs, inputs, 4, 8), (1, kernel, kernel)[-rank:]
        bias, padding = self.any(None, self.weights(outputs)), tuple(k // 2 for k in kernels)
        groups, dilation = self.any(1, 1, math.gcd(inputs, outputs)), self.any(1, 1, 1, 2)
        if self.dice.random() < 0.2:
            w, function = self.weights(inputs, outputs // groups, *kernels), getattr(F, f"conv_transpose{rank}d")
            y = function(x, w, bias, self.any(1, 2), padding, self.any(0, 0, 1), groups, dilation)
        else:
            w, function = self.weights(outputs, inputs // groups, *kernels), getattr(F, f"conv{rank}d")
            y = function(
                x,
                w,
                bias,
                self.any(1, 1, 2),
                self.any(padding, padding, "same", 0, tuple(k - 1 for k in kernels)),
                dilation,
                groups,
            )
        return y / (inputs * kernel**2) ** 0.5

    def arithmetic(self, x):
        other = self.partner(x)
        return self.any(
            lambda: x + other,
            lambda: other + x,
            lambda: torch.sub(x, other, alpha=0.5),
            lambda: 1 - x,
            lambda: -x,
            lambda: other.sigmoid() * x,
            lambda: x / (other.abs() + 1),
            lambda: 2 / (x**2 + 2),
            lambda: x * torch.tensor(0.5),
            lambda: torch.maximum(x, other),
            lambda: x.minimum(other),
            lambda: torch.addcmul(x, other.tanh(), x.cos(), value=0.5),
            lambda: x + (other * x).sin().pow(2) / 3,
            lambda: (x.square() + 1).rsqrt(),
            lambda: x.abs().log1p(),
            lambda: x.tanh().exp(),
        )()

    def activation(self, x):
        plain = (
            F.relu,
            F.relu6,
            F.silu,
            F.gelu,
            F.elu,
            F.mish,
            F.softplus,
            F.hardswish,
            F.hardsigmoid,
            F.hardtanh,
            torch.tanh,
        )
        return self.any(
            *plain,
            lambda x: F.leaky_relu(x, 0.2),
            lambda x: F.gelu(x, approximate="tanh"),
            lambda x: x.clamp(min=-0.3),
            lambda x: F.prelu(x, self.weights(self.any(1, x.shape[1])).tanh()),
            lambda x: F.glu(x, 1),
        )(x)

    def in_place(self, x):
        x = self.view(x) if self.dice.random() < 0.3 else x
        other = self.partner(x)
        if 0 in x.stride() or (other is not x and any(other is each for each in self.values)):
            other = other.clone()
        if any(n > 1 and s == 0 for n, s in zip(x.shape, x.stride(), strict=True)):
            x = x.clone()

        def assign():
            x[:, :1] = 0.25
            return x

        return self.any(
            lambda: x.add_(other),
            lambda: x.__imul__(0.5),
            lambda: x.__isub__(other),
            lambda: F.relu(x, inplace=True),
            lambda: F.leaky_relu_(x, 0.1),
            lambda: x.data.tanh_(),
            lambda: x.copy_(other),
            lambda: x.clamp_(-1, 1),
            assign,
            lambda: torch.add(other, 1, out=x) if other.shape == x.shape else x.zero_(),
        )()

    def view(self, x):
        a, b = self.axis(x), self.axis(x)
        return self.any(
            lambda: x.transpose(a, b),
            lambda: x.movedim(1, -1),
            lambda: x.chunk(2, a)[-1],
            lambda: x.split(2, a)[0],
            lambda: x[..., 1:],
            lambda: x[:, ::2],
            lambda: x[:, :, -1, None],
            lambda: x.flatten(2),
            lambda: x.unsqueeze(a),
            lambda: x.view(x.shape[0], -1, x.shape[-1]),
            lambda: x.reshape(x.shape[0], -1, 2, x.shape[-1]),
            lambda: x.detach(),
            lambda: x[:1].expand(2, *x.shape[1:]),
            lambda: x.unbind(a)[0],
            lambda: x.narrow(a, 0, 1),
            lambda: x.squeeze(a),
        )()

    def copy(self, x):
        return self.any(
            x.clone,
            x.contiguous,
            lambda: x.contiguous(memory_format=torch.channels_last),
            lambda: x.float().type_as(x),
            lambda: x.to(x.device, x.dtype),
            lambda: F.dropout(x, 0.5, False),
            lambda: x.double().to(x.dtype),
        )()

    def index_map(self, x):
        rank = x.dim() - 2
        sides = [self.any(0, 1, 2) for _ in range(2 * rank)]
        linear = ("linear", "bilinear", "trilinear")[rank - 1]
        return self.any(
            lambda: F.pad(x, sides),
            lambda: F.pad(x, [n - 1 for n in sides], value=0.5),
            lambda: x.flip([self.axis(x)]),
            lambda: F.pad(x, sides, self.any("reflect", "replicate", "circular")),
            lambda: x.repeat_interleave(2, self.axis(x)),
            lambda: F.interpolate(x, scale_factor=self.any(2, 3.0, 1.5), mode=self.any("nearest", "nearest-exact")),
            lambda: F.interpolate(x, scale_factor=self.any(2, 0.5), mode=linear, align_corners=self.any(False, True)),
            lambda: F.interpolate(x, size=[self.any(3, 5, 8)] * rank, mode=linear),
            lambda: x.repeat(1, 1, *[2] * rank),
            lambda: getattr(F, f"max_pool{rank}d")(x, *self.any((2,), (3, 2, 1), (2, 2, 0, 1, True))),
            lambda: F.pixel_shuffle(x, 2),
            lambda: getattr(F, f"avg_pool{rank}d")(x, *self.any((2,), (3, 1, 1))),
            lambda: F.pixel_unshuffle(x, 2),
        )()

    def join(self, x):
        parts = [each for each in self.values if each.shape == x.shape][-self.any(2, 3) :]
        if self.dice.random() < 0.2:
            return torch.cat([self.any(x[:, :, :0], x[:, :, :1].repeat(1, 1, 0, *[1] * (x.dim() - 3))), x], 2)
        return self.any(torch.cat, torch.cat, torch.stack)([x, *parts], self.any(1, 2, self.axis(x)))

    def norm(self, x):
        channels, last = x.shape[1], x.shape[-1:]
        w, b = self.any((None, None), (self.weights(channels), self.weights(channels)))
        return self.any(
            lambda: F.group_norm(x, self.any(1, 2, channels), w, b, 0.3),
            lambda: F.instance_norm(x, weight=w, bias=b, eps=0.3),
            lambda: F.batch_norm(
                x, self.weights(channels).detach(), self.weights(channels).detach().abs(), w, b, eps=0.3
            ),
            lambda: F.batch_norm(x, None, None, w, b, True, eps=0.3),
            lambda: F.layer_norm(x, last, self.weights(*last), eps=0.3),
            lambda: F.rms_norm(x, last, eps=0.3),
            lambda: F.normalize(x, dim=self.axis(x), eps=0.3),
        )()

    def reduce(self, x):
        axes = self.any(1, -1, tuple(range(2, x.dim())))
        return self.any(
            lambda: x - x.mean(axes, keepdim=True),
            lambda: x / (x.var(axes, False, True) + 1).sqrt(),
            lambda: x.mean(axes),
            lambda: x.sum(axes, True).mul(0.05).tanh(),
            lambda: x * getattr(F, f"adaptive_avg_pool{x.dim() - 2}d")(x, 1).sigmoid(),
        )()

    def outside(self, x):
        """What no graph knows."""

        def on_a_thread():
            found = []
            with torch.inference_mode(False):
                thread = threading.Thread(target=lambda: found.append(x.cos()))
            thread.start()
            thread.join()
            return found[0]

        def through_numpy():
            array = x.float().cpu().numpy().copy()
            y = x + torch.from_numpy(array).to(x)
            array[...] = 9
            return y

        def change_the_weights():
            self.pool.data[:40].neg_()
            return x

        return self.any(
            lambda: x.softmax(1),
            lambda: x + torch.randn_like(x) / 4,
            lambda: F.dropout(x, 0.3),
            lambda: x + x.new_ones(1),
            lambda: x if x.abs().max() > -1 else -x,
            lambda: scripted(x),
            lambda: Passing.apply(x, self.any(True, False)),
            lambda: torch.as_tensor(x),
            lambda: nn.Parameter(x, False).data,
            on_a_thread,
            through_numpy,
            change_the_weights,
        )()


def memory_groups(tensors):
    first = {}
    return [first.setdefault(each.untyped_storage().data_ptr(), i) for i, each in enumerate(tensors)]


def check(seed, convert, device="cpu", convolves=True, inference=False, half=None, autocast=False):
    """Two calls, since a program keeps values from one to the next. `half` is the model's type, or autocast's."""
    runs, bound = [], 64 * torch.finfo(half).eps if half else 5e-5
    for prepare in (lambda model: model, convert):
        model = prepare(Program(seed, convolves).to(device, None if autocast else half))
        torch.manual_seed(seed)
        with torch.inference_mode() if inference else torch.no_grad(), torch.autocast(device, half, autocast):
            runs.append([model(model.example()) for _ in range(2)])
    for (wanted, expected), (got, seen) in zip(*runs, strict=True):
        for step, pytorchs in zip(seen, expected, strict=True):
            assert step == pytorchs, f"seed {seed}: {step}, not {pytorchs}"
        assert [type(each) for each in got] == [torch.Tensor] * len(wanted), f"seed {seed}"
        assert memory_groups(got) == memory_groups(wanted), f"seed {seed}"
        for a, b in zip(got, wanted, strict=True):
            assert (a - b).abs().max() <= bound * max(1, b.abs().max()), f"seed {seed}"
