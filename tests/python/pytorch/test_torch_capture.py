"""A converted model with autograd off is recorded and fused. Nothing that the model can see may change."""

import copy
import ctypes
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import programs
import tilefold.torch as tt
from helpers import operators_in
from tilefold import _core
from tilefold.torch._capture import audit, guess, program, record, session

SEEDS = int(os.environ.get("TILEFOLD_TEST_SEEDS", "0"))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
pytestmark = pytest.mark.usefixtures("no_grad", "without_tf32")


class Steps:
    """What a call ran: the words for each step, and the calls that made a record run early."""

    def __init__(self, call):
        self.steps, self.breaks = [], []
        token = session.WATCHER.set(self)
        try:
            self.result = call()
        finally:
            session.WATCHER.reset(token)

    def run(self, program, launch):
        self.steps += [(algorithm and "conv: ") + words for algorithm, words, _ in program.runner.describe()]
        return launch()

    def broke(self, function):
        self.breaks.append(function.__name__)


class Net(nn.Module):
    """Two convolutions around whatever a test does."""

    def __init__(self, middle=lambda self, x: x):
        super().__init__()
        self.a, self.norm, self.b = nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 3, padding=1)
        self.middle = middle

    def forward(self, x):
        return self.b(self.middle(self, F.silu(self.norm(self.a(x))))) + x

    def decode(self, x, *, scale=1.0):
        return {"sample": self.b(self.a(x * scale).relu_())}


def pair(middle=lambda self, x: x, device="cpu", **options):
    plain = Net(middle).to(device)
    return plain, tt.convert(copy.deepcopy(plain), **options), torch.randn(2, 4, 9, 10, device=device)


def assert_same(got, want):
    assert type(got) is torch.Tensor
    torch.testing.assert_close(got, want, check_stride=True, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("share", range(8))
def test_random_programs_do_as_in_pytorch(share):
    for seed in range(share, SEEDS or 400, 8):
        programs.check(seed, tt.convert, inference=seed % 5 == 0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_random_programs_in_16_bits(device, autocast):
    for seed in range(40):
        programs.check(
            seed, tt.convert, device, device == "cpu" or seed % 8 == 0, half=torch.bfloat16, autocast=autocast
        )


@needs_gpu
@pytest.mark.parametrize("share", range(16))
def test_random_programs_do_as_in_pytorch_on_cuda(share):
    for seed in range(share, SEEDS or 160, 16):
        programs.check(seed, tt.convert, "cuda", convolves=seed % 5 == 0)


def test_the_graphs_reference_agrees_with_pytorch():
    x, w, scale = torch.randn(2, 8, 5, 6), torch.randn(4, 16, 3, 3), torch.randn(8)
    g, f32 = _core.Graph(), _core.NodeType.float32
    gx, gw, gscale = (g.input(f32, each.shape, each.stride(), 16) for each in (x, w, scale))
    normed = g.standardize(gx, 12, 4, 1e-2, g.per_channel(gscale, 4), None, f32)
    flipped = g.apply(_core.Function.sin, [g.view(gx, x.stride(), (2, 8, 5, 6), (0, 30, 1, 5), 240)], f32)
    y = g.pad(g.pad(g.concat([normed, flipped], 1), 3, 2, 1, _core.Edge.reflect, 0), 2, 1, 3, _core.Edge.circular, 0)
    y = g.convolve(tt._capture.rules.convolution.make_options(False), y, gw, None, f32)
    y = g.pool(g.interpolate(y, (14, 10), [(2, -1, 4), (2, 0, 3)], f32), (3, 2), (2, 1), (1, 1), (1, 1), False, f32)

    parts = (
        F.group_norm(x.double(), 2, scale.double(), eps=1e-2),
        x.double().as_strided((2, 8, 5, 6), (0, 30, 1, 5), 240).sin(),
    )
    want = F.conv2d(F.pad(F.pad(torch.cat(parts, 1), (2, 1, 0, 0), "reflect"), (0, 0, 1, 3), "circular"), w.double())
    want = F.interpolate(F.interpolate(want, (14, 7), mode="bilinear"), (14, 10), mode="bilinear", align_corners=True)
    want = F.max_pool2d(want, (3, 2), (2, 1), 1)
    got = torch.tensor(g.reference([each.data_ptr() for each in (x, w, scale)], y), dtype=torch.float64)
    torch.testing.assert_close(got.view(g.shape(y)), want, rtol=1e-7, atol=1e-7)  # eps is a float32


@pytest.mark.parametrize("device", DEVICES)
def test_a_block_is_fused_and_a_method_too(device):
    plain, ours, x = pair(device=device)
    ran = Steps(lambda: ours(x))
    assert_same(ran.result, plain(x))
    assert (ran.steps, ran.breaks) == (["conv: ", "statistics", "arithmetic, silu", "conv: residual"], [])
    ran = Steps(lambda: ours.decode(x, scale=2.0)["sample"])
    assert_same(ran.result, plain.decode(x, scale=2.0)["sample"])
    assert ran.steps == ["conv: relu", "conv: "]


def test_nothing_is_recorded_with_autograd_on_or_without_fuse():
    _, ours, x = pair()
    with torch.enable_grad():
        assert not Steps(lambda: ours(x)).steps
    assert not Steps(lambda: tt.convert(ours, fuse=False)(x)).steps
    assert type(ours) is Net
    with pytest.raises(TypeError, match="fuse is 'no', but must be True or False"):
        tt.convert(ours, fuse="no")


def test_a_models_own_calls_and_subclasses_are_taken_without_a_warning(recwarn):
    class Standardized(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight - self.weight.mean(), self.bias)

    model, x = nn.Sequential(Standardized(4, 4, 3), nn.ReLU(), Standardized(4, 4, 3)), torch.randn(1, 4, 9, 9)
    want = model(x)
    ran = Steps(lambda: tt.convert(model)(x))
    assert_same(ran.result, want)
    assert (ran.steps, recwarn.list) == (["conv: relu", "conv: "], [])


def test_weights_that_a_batch_norm_standardises_are_part_of_the_graph():
    def standardized(self, x):
        w = F.batch_norm(self.b.weight.reshape(1, 4, -1), None, None, self.b.bias * 2, training=True)
        return F.conv2d(x, w.reshape_as(self.b.weight), padding=1).repeat(1, 2, 1, 1)

    plain, ours, x = pair(standardized)
    ran = Steps(lambda: ours(x))
    torch.testing.assert_close(ran.result, plain(x), check_stride=True, rtol=1e-4, atol=1e-4)
    assert "aten::batch_norm" not in operators_in(lambda: ours(x))[1]
    assert ran.breaks == []


def test_a_layer_that_only_the_reference_loops_could_run_is_left_to_pytorch():
    model, x = nn.Sequential(nn.Conv1d(1, 1, 70000), nn.ReLU()), torch.randn(1, 1, 70002)
    want, ran = model(x), Steps(lambda: tt.convert(model)(x))
    assert torch.equal(ran.result, want)
    assert ran.steps == []


def test_hooks_see_and_change_values_and_keep_ordinary_tensors():
    kept = []
    plain, ours, x = pair()
    for model in (plain, ours):
        model.norm.register_forward_hook(lambda _, args, y: kept.append(args[0]) or y * float(y.max()))
    assert_same(ours(x), plain(x))
    assert_same(*kept)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_ends_the_record_and_leaves_real_values(error):
    def fail(self, x):
        self.last = x
        raise error

    plain, ours, x = pair(fail)
    for model in (plain, ours):
        with pytest.raises(error):
            model(x)
    assert_same(ours.last, plain.last)
    assert torch._C._len_torch_function_stack() == 0


def test_native_code_gets_values_or_an_error_that_names_the_way_out():
    def by_address(self, x):
        ctypes.memset(x.data_ptr(), 0, 40)
        return x

    plain, ours, x = pair(by_address)
    assert_same(ours(x), plain(x))

    def behind_pytorchs_back(self, x):
        return torch.from_dlpack(torch._C._to_dlpack(x))

    with pytest.raises(RuntimeError, match="fuse=False"):
        pair(behind_pytorchs_back)[1](x)

    class Native(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return behind_pytorchs_back(None, x.contiguous()) * 2

    plain, ours, x = pair(lambda self, x: Native.apply(x))
    assert_same(ours(x), plain(x))


def by_an_old_pointer(weight):
    address = weight.data_ptr()
    return lambda: ctypes.memset(address + 12, 0, 4)


def by_an_old_array(weight):
    array = weight.detach().numpy().reshape(-1)
    return lambda: array.__setitem__(3, 0)


def by_a_pointer_from(address_of):
    def way(weight):
        address = address_of(weight)
        return lambda: ctypes.memset(address + 12, 0, 4)

    return way


def by_an_alias_from(alias_of):
    def way(weight):
        values = alias_of(weight.detach()).view(-1)
        return lambda: values[3].zero_()

    return way


def by_a_few_bytes_of_an_old_storage(weight):
    storage = weight.untyped_storage()
    return lambda: storage.__setitem__(15, 0)


def by_torchscript(weight):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    rectify = torch.jit.script(nn.ReLU(inplace=True))
    return lambda: rectify(weight)


def by_an_old_storage(weight):
    storage = weight.untyped_storage()
    return lambda: storage.fill_(0)


class Writer(Net):
    """Changes a tensor of its own after its use, and then uses it again."""

    def forward(self, x, writes=True):
        y = super().forward(x)
        if writes:
            self.write()
        return super().forward(y)


def writers(way, name="a.weight", **options):
    plain = Writer()
    plain.norm = nn.BatchNorm2d(8).eval()
    plain.norm.running_mean.copy_(torch.linspace(-1, 1, 8))
    models = plain, tt.convert(copy.deepcopy(plain), **options)
    for model in models:
        model.write = way(model.state_dict(keep_vars=True)[name])
    return *models, torch.randn(2, 4, 9, 10)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["a.weight", "b.bias", "norm.running_mean"])
@pytest.mark.parametrize("way", [by_an_old_pointer, by_an_old_array, by_torchscript, by_an_old_storage])
def test_weights_that_are_changed_unseen_after_their_use_were_read_in_time(way, name, frozen):
    plain, ours, x = writers(way, name, frozen=frozen)
    ours.b.bias.copy_(plain.b.bias.copy_(torch.tensor([1.0, -1, 1, -1])))
    start = copy.deepcopy(plain.state_dict())
    for _ in range(3):
        assert_same(ours(x, writes=True), plain(x))
        for model in (plain, ours):
            model.load_state_dict(start)


@pytest.mark.parametrize("way", [by_an_old_pointer, by_an_old_array])
def test_one_weight_that_is_written_unseen_between_calls_is_read(way):
    plain, ours, x = writers(way)
    for _ in range(2):
        before = ours(x, writes=False)
    for model in (plain, ours):
        model.write()
    assert_same(ours(x, writes=False), plain(x, writes=False))
    assert not torch.equal(ours(x, writes=False), before)


ON_ANY_DEVICE = [
    by_an_alias_from(torch.from_dlpack),
    by_an_alias_from(lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w))),
    by_a_few_bytes_of_an_old_storage,
    by_an_old_storage,
    by_torchscript,
]
ON_THE_CPU = [
    by_an_old_pointer,
    by_an_old_array,
    by_a_pointer_from(lambda w: w.data[0].data_ptr()),
    by_a_pointer_from(lambda w: w.untyped_storage().data_ptr()),
    by_a_pointer_from(lambda w: w.storage().data_ptr()),
    by_a_pointer_from(lambda w: w.detach().__array__().ctypes.data),
]
ON_CUDA = [by_an_alias_from(lambda w: torch.as_tensor(Lent(w.__cuda_array_interface__), device="cuda"))]


class Lent:
    def __init__(self, interface):
        self.__cuda_array_interface__ = interface


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("when", ["before convert", "between calls"])
@pytest.mark.parametrize(
    ("device", "way"),
    [("cpu", way) for way in ON_ANY_DEVICE + ON_THE_CPU]
    + [pytest.param("cuda", way, marks=needs_gpu) for way in ON_ANY_DEVICE + ON_CUDA],
)
def test_what_was_handed_out_outside_any_call_may_first_write_a_weight_in_a_late_one(device, way, when):
    plain, x = Writer().to(device), torch.randn(2, 4, 9, 10, device=device)
    ours = copy.deepcopy(plain)
    plain.write = way(plain.a.weight)
    if when == "before convert":
        ours.write = way(ours.a.weight)
    tt.convert(ours)
    for _ in range(4):
        assert_same(ours(x, False), plain(x, False))
    if when == "between calls":
        ours.write = way(ours.a.weight)
    assert_same(ours(x), plain(x))


def test_a_computed_weight_may_be_written_through_its_address():
    class Computing(Net):
        def forward(self, x):
            weight = self.a(x)[:, :4, :3, :3].clone()
            write = by_an_old_pointer(weight)
            return (F.conv2d(x, weight), self.writes and write())[0]

    plain, x = Computing(), torch.randn(2, 4, 9, 10)
    ours = tt.convert(copy.deepcopy(plain))
    for plain.writes in (False, False, True):
        ours.writes = plain.writes
        assert_same(ours(x), plain(x))


@pytest.mark.parametrize("make", [lambda x: torch.ones(2), lambda x: x[0, 0, 0, :2] * 0 + 1])
@pytest.mark.parametrize("give", [lambda y, x: vars(y).update(vars(x)), lambda y, x: setattr(y, "__dict__", vars(x))])
def test_a_waiting_tensor_lends_only_the_users_attributes(give, make):
    def lend(self, x):
        x.note, y = "seen", make(x)
        give(y, x)
        assert (y.tolist(), y.dim(), vars(y), vars(x)) == ([1, 1], 1, {"note": "seen"}, {"note": "seen"})
        attributes = vars(z := x + 1)
        attributes["peak"] = z.max()
        return x * z.peak

    plain, ours, x = pair(lend)
    assert_same(ours(x), plain(x))


@pytest.mark.parametrize("once", [False, True])
def test_a_pointer_that_a_call_takes_may_write_a_weight_in_that_call_or_a_later_one(once):
    class Pointing(Net):
        write = None

        def forward(self, x, writes):
            self.write = (once and self.write) or by_an_old_pointer(self.a.weight)
            return (super().forward(x), writes and self.write())[0]

    plain, x = Pointing(), torch.randn(2, 4, 9, 10)
    ours = tt.convert(copy.deepcopy(plain))
    for writes in (False, False, True):
        assert_same(ours(x, writes), plain(x, writes))


def test_a_late_first_write_with_no_warning_is_an_error_once():
    def as_native_code_would(weight):
        address = torch._C.TensorBase.data_ptr(weight)
        return lambda: ctypes.memset(address, 0, weight.nbytes)

    plain, ours, x = writers(as_native_code_would)
    ours(x, writes=False)
    with pytest.raises(RuntimeError, match="fuse=False"):
        ours(x)
    ours.load_state_dict(plain.state_dict())
    assert_same(ours(x), plain(x))


def test_weights_that_stay_as_they_are_cost_copies_on_the_first_call_only(monkeypatch, tmp_path):
    plain, ours, x = pair()
    first, state = ours(x), ours.state_dict()
    torch.save(state, tmp_path / "a.pt")
    ours.load_state_dict(torch.load(tmp_path / "a.pt"), assign=True)
    assert copy.deepcopy(ours).a.weight.data_ptr() != plain.a.weight.data_ptr()
    safetensors = pytest.importorskip("safetensors.torch", exc_type=ImportError)  # which Wine 8 cannot load
    safetensors.save_file(ours.state_dict(), tmp_path / "a.safetensors")
    monkeypatch.setattr(audit, "_span_of", None)
    assert torch.equal(ours(x), first)


class Marked(torch.Tensor):
    pass


def through_data(self, x):
    holder = nn.Parameter(torch.zeros(1))
    holder.data = x
    return holder + 1


def swapped(self, x):
    other = x * 2
    torch.utils.swap_tensors(x, other)
    return x - other.sin()


def with_a_gradient(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.b(x).square().sum(), x)[0]


@pytest.mark.parametrize(
    "middle",
    [
        lambda self, x: x.as_subclass(Marked).as_subclass(torch.Tensor),
        lambda self, x: torch.Tensor._make_subclass(Marked, x).as_subclass(torch.Tensor),
        lambda self, x: torch.Tensor.as_subclass(x, Marked).as_subclass(torch.Tensor),
        lambda self, x: x.apply_(abs),
        lambda self, x: Marked(x).as_subclass(torch.Tensor),
        lambda self, x: nn.Parameter(x) + 1,
        lambda self, x: x[:].detach().detach_() + x.data.detach_(),
        lambda self, x: x[torch.tensor(1, dtype=torch.uint8)].flatten(0, 1),
        lambda self, x: copy.copy(x),
        lambda self, x: torch.tensor((x + 1).tolist()),
        lambda self, x: pickle.loads(pickle.dumps(copy.deepcopy(x))),
        lambda self, x: torch.vmap(torch.sin)(x),
        lambda self, x: torch.stack([each * 2 for each in x]),
        lambda self, x: torch.ops.aten.add.Tensor(x, x),
        lambda self, x: torch.from_dlpack(x),
        lambda self, x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
        swapped,
        through_data,
        with_a_gradient,
    ],
)
def test_other_ways_to_a_tensors_values(middle):
    plain, ours, x = pair(middle)
    assert_same(ours(x), plain(x))


def test_the_compiler_knows_the_methods_that_have_stand_ins():
    def call(x):
        return torch.Tensor.as_subclass(x, Marked) + len(x.long().tolist()) + torch.from_numpy(x.numpy())

    x = torch.randn(3)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        got = torch.compile(call, backend="eager", fullgraph=True)(x)
    assert type(got) is Marked
    assert torch.equal(got, call(x))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.from_numpy(x.cpu().numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_dlpack(x),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x),
        lambda x: x.data[:, :].sin_(),
        lambda x: torch.from_numpy(x.mul_(2).numpy()),
        lambda x: nn.Parameter(x).detach(),
        lambda x: x.apply_(abs),
        lambda x: torch.zeros(x.shape).map_(x, max),
        lambda x: x.map2_(x, x, lambda a, b, c: a * b + c),
        lambda x: torch.Tensor.as_subclass(x, Marked).as_subclass(torch.Tensor),
        lambda x: torch.from_numpy(torch.Tensor.numpy(x)),
        lambda x: torch.tensor(torch.Tensor.tolist(x)),
        lambda x: x + len(repr(x.shape) + repr(x)[:6]),
    ],
)
def test_another_thread_gets_the_values(read):
    with ThreadPoolExecutor(1) as pool:
        plain, ours, x = pair(lambda self, x: pool.submit(read, x).result() + x)
        for _ in range(2):
            assert_same(ours(x), plain(x))


def reshapes_and_lists(x: torch.Tensor) -> float:
    values: list[list[list[list[float]]]] = x.tolist()
    x.unsqueeze_(0)
    return values[0][0][0][0]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript_gets_ordinary_tensors():
    scripted = torch.jit.script(reshapes_and_lists)
    for middle in (lambda self, x: (scripted(x) * x).squeeze(0), lambda self, x: torch.jit.trace(torch.sin, x)(x + 1)):
        plain, ours, x = pair(middle)
        assert_same(ours(x), plain(x))


def test_a_detached_result_may_be_changed_under_autograd():
    class Cropping(Net):
        def forward(self, x):
            return super().forward(x)[..., 1:].detach()

    y = tt.convert(Cropping())(torch.randn(2, 4, 9, 10))
    with torch.enable_grad():
        shift = torch.zeros(1, requires_grad=True)
        y.add_(shift).sum().backward()
    assert shift.grad.item() == y.numel()


@pytest.mark.parametrize(
    "options", [{}, {"memory_limit": 1 << 30}, {"memory_format": torch.channels_last, "fuse": False}], ids=str
)
def test_a_transformer_gives_padded_positions_what_it_did(options):
    class Tagger(Net):
        def forward(self, x):
            padded = torch.arange(90) >= torch.tensor([[60], [90]])
            return self.encoder(self.a(x).flatten(2).mT, src_key_padding_mask=padded)

    model, x = Tagger(), torch.randn(2, 4, 9, 10)
    model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    want = model(x)
    assert_same(tt.convert(model, **options)(x), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("axes", [1, 2, 3, (0, 1), (2, 3)])
def test_a_sum_counts_exactly(axes, dtype):
    class Counter(Net):
        def forward(self, mask):
            return F.interpolate(mask, scale_factor=1).sum(axes).neg()

    mask = (torch.rand(2, 7, 13, 41, generator=torch.Generator().manual_seed(0)) < 0.4).to(dtype)
    assert torch.equal(tt.convert(Counter())(mask), -mask.sum(axes))


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_a_deviation_is_right_where_float32_cannot_hold_its_square(scale):
    class Spread(Net):
        def forward(self, x):
            return F.interpolate(x, scale_factor=1).std((2, 3)).neg()

    x = torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(0)) * scale
    torch.testing.assert_close(tt.convert(Spread())(x), -x.std((2, 3)), rtol=1e-5, atol=0)


def with_an_outlier_first(size):
    x = torch.randn(2, 16, 40, 48, generator=torch.Generator().manual_seed(0))
    x[:, 0, 0, 0] = size
    return x


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1e16, 3e18, 8e18, 1.5e19, 6e19, 1e21, 1e30])
@pytest.mark.parametrize("axes", [1, 3, (2, 3), (1, 2, 3)])
def test_a_variance_is_finite_where_pytorchs_is(axes, size, device):
    class Spread(Net):
        def forward(self, x):
            return F.interpolate(x, scale_factor=1).var(axes).neg()

    for x in (with_an_outlier_first(1) * size, with_an_outlier_first(size), with_an_outlier_first(size).flip(2, 3)):
        x = x.to(device)
        ran, finite = Steps(lambda x=x: tt.convert(Spread())(x)), x.var(axes).isfinite()
        assert not ran.breaks
        exact = -x.double().var(axes)
        torch.testing.assert_close(ran.result[finite].double(), exact[finite], rtol=1e-5, atol=0)
        assert not ran.result[exact.float().isinf()].isfinite().any()


@pytest.mark.parametrize("size", [8e18, 1.5e19])
@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 16), nn.InstanceNorm2d(16), nn.LayerNorm((16, 40, 48))])
def test_a_norm_is_right_beside_an_outlier_whose_square_float32_barely_holds(norm, size):
    class Normed(Net):
        def forward(self, x):
            return norm(F.interpolate(x, scale_factor=1))

    x = with_an_outlier_first(size)
    assert_same(tt.convert(Normed())(x), copy.deepcopy(norm).double()(x.double()).float())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pool", [F.avg_pool1d, F.max_pool1d])
def test_tokens_are_pooled_in_pytorchs_layout(pool, device):
    class Pooling(Net):
        def forward(self, x):
            rows = self.a(x).flatten(2)
            return pool(rows, 2), pool(rows.mT.contiguous().mT, 2)

    model, x = Pooling().to(device), torch.randn(2, 4, 9, 10, device=device)
    wanted = model(x)
    for got, want in zip(tt.convert(model)(x), wanted, strict=True):
        assert_same(got, want)


def test_a_write_waits_for_the_run_that_another_thread_has_begun(monkeypatch):
    begun, written, advance = threading.Event(), threading.Event(), program.Run.advance

    def slowly(*args):
        begun.set()
        written.wait(0.1)
        advance(*args)

    def overwrite(self, x):
        with ThreadPoolExecutor(1) as pool:
            read = pool.submit(x.tolist)
            begun.wait(10)
            self.a.weight.zero_()
            written.set()
            return torch.tensor(read.result())

    plain, ours, x = pair(overwrite)
    monkeypatch.setattr(program.Run, "advance", slowly)
    assert_same(ours(x), plain(x))


def test_an_argument_may_contain_itself():
    class Traversing(Net):
        def forward(self, node):
            return super().forward(node["next"][0]["x"])

    model, node = Traversing(), {"next": []}
    node["next"].append(node)
    node["x"] = torch.randn(2, 4, 9, 10)
    want, ran = model(node), Steps(lambda: tt.convert(model)(node))
    assert_same(ran.result, want)
    assert ran.steps


def test_a_long_chain_of_shuffles_is_planned_at_once():
    def shuffle(self, x):
        for _ in range(60):
            x = x.transpose(1, 3).reshape(x.shape)
        return x

    plain, ours, x = pair(shuffle)
    assert_same(ours(x), plain(x))


def test_a_method_outlives_its_tensor():
    def later(self, x):
        read = (x + 1).tolist
        x.sum().item()
        return (x + 2) * torch.tensor(read())

    plain, ours, x = pair(later)
    assert_same(ours(x), plain(x))


def test_a_recorded_tensor_is_of_pytorchs_own_class():
    scales = {torch.Tensor: 2}

    def helper(x):
        return x * scales.get(type(x), 5) if type(x) is torch.Tensor and x.__class__ is torch.Tensor else -x

    plain, ours, x = pair(lambda self, x: helper(x))
    ran = Steps(lambda: ours(x))
    assert_same(ran.result, plain(x))
    assert (len(ran.steps), ran.breaks, vars(ran.result)) == (4, [], {})


def test_an_input_that_native_code_changes_after_its_use_was_read_in_time():
    def overwrite(self, y):
        ctypes.memset(self.address, 0, 80)
        return y

    plain, ours, x = pair(overwrite)
    results = []
    for model in (plain, ours):
        given = x.clone()
        model.address = given.data_ptr()
        results.append(model(given))
    assert_same(results[1], results[0])


@pytest.mark.parametrize("device", DEVICES)
def test_weights_that_are_freed_or_swapped_after_their_use_were_read_in_time(device):
    def offload(self, x):
        self.a.weight.untyped_storage().resize_(0)
        self.norm.weight.data = torch.zeros_like(self.norm.weight)
        return x

    plain, ours, x = pair(offload, device)
    assert_same(ours(x), plain(x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [False, True])
def test_changed_weights_are_seen(device, frozen):
    plain, ours, x = pair(device=device, frozen=frozen)
    ours(x)
    for model in (plain, ours):
        model.a.weight.data.mul_(-2)
        model.b.bias[0] = 3
    assert_same(ours(x), plain(x))
    assert bool(ours._tilefold.kept) is frozen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_pytorchs_types_and_no_more_error(device, dtype):
    seen = []
    plain, ours, x = pair(lambda self, x: seen.append(x.dtype) or F.interpolate(x, scale_factor=1.0), device)
    exact = plain(x)
    with torch.autocast(device, dtype):
        want, got = plain(x), ours(x)
    assert (got.dtype, seen[2]) == (want.dtype, seen[1])
    assert (got - exact).norm() <= (want - exact).norm()


@pytest.mark.parametrize("device", DEVICES)
def test_statistics_are_stable_and_reproducible_and_nan_stays_in_its_window(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.GroupNorm(2, 8)).to(device)
    model[0].weight.copy_(torch.eye(8)[..., None, None])
    x = 50 + 0.02 * torch.randn(2, 8, 90, 90, device=device)
    want, y = copy.deepcopy(model).double()(x.double()), tt.convert(model)(x)
    assert (y - want).norm() < 2e-4 * want.norm()
    assert torch.equal(y, model(x))

    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), nn.ELU())
    model = nn.Sequential(model, nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3)).to(device)
    x = torch.randn(1, 8, 12, 12, device=device)
    x[0, 0, 1, 5] = torch.nan
    want = copy.deepcopy(model).cpu().double()(x.cpu().double())
    assert torch.equal(tt.convert(model)(x).isnan().cpu(), want.isnan())


def test_a_dropped_tensor_leaves_nothing_of_itself_to_a_later_one():
    references = []

    def mark(self, x):
        assert not hasattr(x, "mark")
        x.mark = 1
        references.append(weakref.ref(x + 1))
        return x

    plain, ours, x = pair(mark)
    for _ in range(3):
        assert_same(ours(x), plain(x))
    assert [each() for each in references] == [None] * 6


def test_many_threads_call_one_model():
    plain, ours, _ = pair()
    inputs = [torch.randn(1, 4, 8 + i % 3, 8) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(ours), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_same(y, plain(x))


@pytest.mark.parametrize("where", ["around", "inside"])
def test_torch_compile_works(where):
    inner = torch.compile(lambda x: x.sin() * 2, backend="aot_eager") if where == "inside" else torch.sin
    plain, ours, x = pair(lambda self, x: inner(x))
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if where == "around" else ours
    for _ in range(2):
        assert_same(run(x), plain(x))


def test_memory_format_keeps_its_meaning():
    plain, ours, x = pair(memory_format=torch.channels_last)
    y = ours.decode(x)["sample"]
    assert_same(y, plain.decode(x)["sample"].contiguous(memory_format=torch.channels_last))


def test_a_copy_and_a_pickle_are_fused_and_revert_undoes_it():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()), torch.randn(1, 4, 8, 8)
    want = model(x)
    tt.convert(model, frozen=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model[:]):
        ran = Steps(lambda twin=twin: twin(x))
        assert_same(ran.result, want)
        assert ran.steps == ["conv: relu"]
    assert type(tt.revert(model)) is nn.Sequential
    assert not hasattr(model, "_tilefold")


def test_a_model_that_asks_for_exact_classes_finds_them():
    class Picky(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = Net()

        def forward(self, x):
            return self.part(x) if type(self.part) is Net else None

    class Exact(nn.Module):
        def forward(self, x):
            return x if type(x) is torch.Tensor else None

    x = torch.randn(1, 4, 8, 8)
    assert tt.convert(Picky())(x) is not None
    ran = Steps(lambda: tt.convert(nn.Sequential(Net(), Exact()))(x))
    assert ran.result is not None
    assert ran.steps


@needs_gpu
def test_work_on_other_streams_keeps_its_order():
    side = torch.cuda.Stream()

    def detour(self, x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            y = F.conv2d(x, self.a.weight.new_ones(8, 8, 1, 1)).tanh()
        torch.cuda.current_stream().wait_stream(side)
        return y + x

    plain, ours, x = pair(detour, "cuda")
    for scale in (1, 2, 3):
        torch.cuda._sleep(20_000_000)
        assert_same(ours(x * scale), plain(x * scale))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_program_that_starts_early_gives_the_same_bits_whether_or_not_it_was_right(frozen, device, monkeypatch):
    class Turning(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Net() for _ in range(6))

        def forward(self, x, turns):
            for i, block in enumerate(self.blocks):
                x = block(-x if turns and i == 4 else x)
            return x

    early, advance = [], program.Run.advance
    monkeypatch.setattr(guess, "_SECONDS_OF_A_VISIT", 0)
    monkeypatch.setattr(program.Run, "advance", lambda *args: early.append(1) or advance(*args))
    monkeypatch.setattr(record, "runs_beside_the_host", lambda device: True)
    plain, x = Turning().to(device), torch.randn(2, 4, 9, 10, device=device)
    ours, turns = tt.convert(copy.deepcopy(plain), frozen=frozen), [False, False, True, True, True, False]
    results = [ours(x, each) for each in turns]
    assert len(early) > len(turns)
    for each, y in zip(turns, results, strict=True):
        assert torch.equal(y, results[turns.index(each)])
        torch.testing.assert_close(y, plain(x, each), rtol=1e-4, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("frozen", [False, True])
def test_a_cuda_graph_captures_it(frozen):
    plain, ours, x = pair(device="cuda", frozen=frozen)
    ours(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ours(x)
    x.normal_()
    graph.replay()
    assert_same(y, plain(x))
