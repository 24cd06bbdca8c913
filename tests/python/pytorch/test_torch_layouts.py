"""In training, plain `convert` keeps inner tensors channels-last, and no code of the model can tell."""

import contextlib
import copy
import importlib.util
import os
import pickle
import queue
import shutil
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilefold
import training_programs
from helpers import assert_close, channels_last, needs_cuda
from programs import scripted
from tilefold.torch import convert, functional
from tilefold.torch._layout import relaid, rules, session, unseen

SEEDS = int(os.environ.get("TILEFOLD_TEST_SEEDS", "0"))
pytestmark = [
    pytest.mark.usefixtures("without_tf32"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which extensions are loaded"),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """The CPU is made to relay too, with PyTorch's operators in place of the norms' kernels."""

    def on_kernels(x, weight, bias, groups, eps, dtype):
        if max(x.shape[2:]) == 1:
            return None
        return channels_last(torch.group_norm(x if x.dim() > 3 else x.contiguous(), groups, weight, bias, eps))

    if request.param == "cpu":
        monkeypatch.setattr(session, "DEVICES", {"cpu"})
        monkeypatch.setattr(rules, "on_kernels", on_kernels)
    return request.param


@pytest.fixture
def copies(monkeypatch):
    """The shapes of the tensors that were restored by a copy."""
    shapes, restore = [], relaid._restore

    def noting(x, *flags):
        shapes.extend([] if x.is_contiguous() else [tuple(x.shape)])
        restore(x, *flags)

    monkeypatch.setattr(relaid, "_restore", noting)
    return shapes


class Around(nn.Module):
    """Has `middle(self, y)` between two layers."""

    def __init__(self, middle, rank=2):
        super().__init__()
        layer = getattr(nn, f"Conv{rank}d")
        self.first, self.inner, self.last = layer(3, 8, 3, padding=1), layer(8, 8, 3, padding=1), layer(8, 5, 1)
        self.scale = nn.Parameter(torch.rand(8) + 0.5)
        self.middle, self.seen = middle, []

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))

    def note(self, *tensors):
        self.seen += [(type(each), each.dtype, each.stride()) for each in tensors if each is not None]


def flatly(model, y):
    return y.view(-1).sin().view(y.shape)


def step(model, device, rank=2, dtype=None):
    torch.manual_seed(1)
    x = torch.randn(2, 3, *(4, 6, 10)[-rank:], device=device, requires_grad=True)
    x.register_hook(model.note)
    with torch.autocast(device, dtype, dtype is not None):
        y = model(x)
    model.note(y)
    y.backward(torch.randn(y.shape).to(y))
    return [y, x.grad, *(each.grad for each in model.parameters() if each.grad is not None)]


def assert_same(model, device, rank=2, prepare=lambda model: None):
    ours, theirs = convert(copy.deepcopy(model).to(device)), model.to(device)
    prepare(ours), prepare(theirs)
    got, wanted = step(ours, device, rank), step(theirs, device, rank)
    assert ours.seen == theirs.seen
    assert not torch._C._len_torch_function_stack()
    for a, b in zip(got, wanted, strict=True):
        # A bias before a norm has a gradient of 0, but for rounding.
        torch.testing.assert_close(a, b, rtol=0, atol=5e-5 * max(1, b.abs().max().item()))


def is_relaid(y):
    with torch._C.DisableTorchFunction():
        return not y.is_contiguous()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", range(4))
def test_random_programs(device, share, copies):
    """Each compiles kernels of its own on CUDA."""
    for seed in range(share, SEEDS or (600 if device == "cpu" else 16), 4):
        training_programs.check(seed, convert, device)
    assert copies


def batch_norm(model, y):
    return F.batch_norm(y, torch.zeros_like(model.scale), torch.ones_like(model.scale), model.scale, model.scale, True)


# With the ranks in which each takes a relaid tensor as it is.
PASSING = {
    "activations": (lambda m, y: F.gelu(F.leaky_relu(F.silu(y), 0.1, True)).tanh(), 1, 2, 3),
    "prelu": (lambda m, y: F.prelu(y, m.scale), 2, 3),
    "residual": (lambda m, y: (m.inner(y).add_(y) / 2 + y).relu_(), 1, 2),
    "gate": (lambda m, y: y * y.mean((2, 3), keepdim=True).sigmoid() * m.scale.view(8, 1, 1), 2),
    "casts": (lambda m, y: y.to(torch.float64).float().clone(), 2),
    "cat": (lambda m, y: torch.cat([y, y.sin()], 2), 2),
    "pad": (lambda m, y: F.pad(y, (1, 2)), 1, 2),
    "no dropout": (lambda m, y: F.dropout(F.dropout(y, 0.0), 0.5, False), 2),
    "dropout of channels": (lambda m, y: F.dropout2d(y), 2),
    "batch norm": (batch_norm, 2, 3),
    "batch norm in evaluation": (lambda m, y: F.batch_norm(y, m.scale.data, m.scale.data, m.scale, m.scale), 2),
    "group norm": (lambda m, y: F.group_norm(y, 2, m.scale, m.scale), 1, 2),
    "instance norm": (lambda m, y: F.instance_norm(y, weight=m.scale), 3),
    "max pooling": (lambda m, y: getattr(F, f"max_pool{y.dim() - 2}d")(y.relu(), 3, 2, 1), 2, 3),
    "max pooling alone": (lambda m, y: getattr(F, f"max_pool{y.dim() - 2}d")(y, 2, 1, 1, 2), 2, 3),
    "padded average": (lambda m, y: F.avg_pool2d(y, 3, 1, 1), 2),
    "average pooling": (lambda m, y: F.adaptive_avg_pool2d(F.avg_pool2d(y, 3, 1, ceil_mode=True), 3), 2),
    "nearest": (lambda m, y: F.interpolate(y, scale_factor=2), 2, 3),
    "bilinear": (lambda m, y: F.interpolate(y, scale_factor=1.5, mode="bilinear"), 2),
    "bicubic": (lambda m, y: F.interpolate(y, scale_factor=0.5, mode="bicubic", antialias=True), 2),
    "trilinear": (lambda m, y: F.interpolate(y, scale_factor=2, mode="trilinear"), 3),
}
passing = pytest.mark.parametrize(("name", "rank"), [(name, rank) for name in PASSING for rank in PASSING[name][1:]])


@passing
def test_the_usual_calls_need_no_copy_but_the_outputs(device, name, rank, copies):
    assert_same(Around(PASSING[name][0], rank), device, rank)
    assert [shape[1] for shape in copies] == [5]


@passing
def test_a_tensor_may_be_restored_between_the_two_passes(device, name, rank):
    def middle(model, y):
        z = PASSING[name][0](model, y)
        y.register_hook(model.note)
        model.note(y)
        return z

    assert_same(Around(middle, rank), device, rank)


def on_a_thread(model, y):
    thread = threading.Thread(target=model.note, args=(y,))
    thread.start()
    thread.join()


def by_a_queue(model, y):
    jobs = queue.Queue()
    thread = threading.Thread(target=lambda: model.note(jobs.get()))
    thread.start()
    jobs.put(model.inner(y))
    thread.join()


def by_a_pool(model, y):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        pool.submit(model.note, model.inner(y)).result()


def alias(make):
    def use(model, y):
        other = make(y)
        with torch.no_grad():
            y.mul_(2)
        model.seen.append(other.data_ptr() == y.data_ptr())
        model.note(other)

    return use


def under(make):
    def use(model, y):
        with make(model):
            z = model.inner(y.sin()) + y
        y.add_(0) if z.grad_fn is None else z.register_hook(model.note)
        return z if z.requires_grad else None

    return use


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            assert function not in (torch.Tensor.add, F.batch_norm) or args[0].is_contiguous()
            return function(*args, **kwargs or {})


class Calls(TorchFunctionMode):
    def __init__(self, model):
        self.model = model

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.model.note(args[0])
        return function(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.model.seen.append(function)
        self.model.note(args[0])
        return function(*args, **kwargs or {})


def strides_in(transform):
    def use(model, y):
        def function(x):
            model.seen.append(x.stride())
            return x.reshape(-1).sin()[::2].sum()

        return y + transform(function)(y).sum() / 100

    return use


def retained(model, y):
    z = model.inner(y)
    y.retain_grad()
    model.first.weight.register_hook(lambda _: model.note(y.grad))
    return z


def in_a_function(model, y):
    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                ctx.save_for_backward(model.inner(x.detach()).detach(), model.inner(x.detach()))
            return x * 2

        @staticmethod
        def backward(ctx, dy):
            model.note(dy, *ctx.saved_tensors)
            return dy * 2

    return Inner.apply(y)


def ordinary_operand(join):
    def use(model, y):
        other = model.scale.view(8, 1, 1) * torch.ones(y.shape, device=y.device)
        other.register_hook(model.note)
        return join(other, y)

    return use


def with_a_penalty(model, y):
    z = model.inner(y.tanh())
    (slope,) = torch.autograd.grad(z.square().sum(), y, create_graph=True)
    model.note(slope)
    return y + slope / 10


def behind_autograds_back(model, y):
    z = y.sigmoid()
    z.data.mul_(0.5)
    return z


def raw_gradients(model, y):
    z = model.inner(y.sin())
    z.grad_fn.register_hook(lambda gradients, _: model.note(gradients[0]))
    return z


def on_a_stream(wait):
    def use(model, y):
        stream = torch.Stream(y.device)
        wait(stream)
        with stream:
            z = y.sin().view(y.shape)
        stream.synchronize()
        return z + y

    return lambda model, y: use(model, y) if y.is_cuda else flatly(model, y)


# Each gives what follows y, or None to go on with y.
LOOKS = {
    "view": flatly,
    "strides": lambda m, y: m.note(y, y.relu(), m.inner(y)),
    "in place through a view": lambda m, y: y[:, 2:].mul_(2).sum() * 0 + y,
    "out": lambda m, y: m.note(torch.sin(y.detach() + 1, out=torch.empty(0, device=y.device))),
    "dropout": lambda m, y: F.dropout(y),
    "noise": lambda m, y: y + torch.randn_like(y),
    "one pixel": lambda m, y: m.note(F.adaptive_avg_pool2d(y, 1), m.inner(F.adaptive_avg_pool2d(y, 1))),
    "own convolution": lambda m, y: F.conv2d(y, m.inner.weight),
    "tilefold's functional": lambda m, y: m.note(functional.conv2d(y, m.inner.weight)),
    "tilefold's operator": lambda m, y: m.note(tilefold.conv(y, m.inner.weight)),
    "retain_grad": retained,
    "node's hook": raw_gradients,
    "data": behind_autograds_back,
    "penalty": with_a_penalty,
    "function": in_a_function,
    "ordinary term": ordinary_operand(lambda other, y: y + other),
    "ordinary factor": ordinary_operand(torch.mul),
    "ordinary part": ordinary_operand(lambda other, y: torch.cat([other, y])),
    "ordinary target": ordinary_operand(lambda other, y: other.add_(y)),
    "channels-last stream": lambda m, y: m.note(channels_last(torch.ones(y.shape, device=y.device)) + y),
    "channels-last into a norm": lambda m, y: m.note(F.group_norm(channels_last(y), 2)),
    "subclass": lambda m, y: y + torch.ones(1, device=y.device).as_subclass(Subclass),
    "subclass in a norm": lambda m, y: m.note(F.batch_norm(y, None, None, m.scale.as_subclass(Subclass), None, True)),
    "thread": on_a_thread,
    "queue": by_a_queue,
    "pool": by_a_pool,
    "stream after an event": on_a_stream(lambda stream: stream.wait_stream(torch.cuda.current_stream())),
    "stream after the host": on_a_stream(lambda stream: torch.cuda.synchronize()),
    "parameter": alias(nn.Parameter),
    "variable": alias(torch.autograd.Variable),
    "as_subclass": alias(lambda y: y.as_subclass(torch.Tensor)),
    "unbound as_subclass": alias(lambda y: torch.Tensor.as_subclass(y, torch.Tensor)),
    "set_": alias(lambda y: torch.no_grad()(torch.empty(0, device=y.device).set_)(y)),
    "capsule": alias(lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y))),
    "script": lambda m, y: m.note(scripted(y)),
    "compiled": lambda m, y: torch.compile(lambda x: x.view(-1).cos().view(x.shape), backend="aot_eager")(y),
    "vmap": strides_in(torch.vmap),
    "grad": strides_in(torch.func.grad),
    "no_grad": under(lambda m: torch.no_grad()),
    "inference_mode": under(lambda m: torch.inference_mode()),
    "default device": under(lambda m: torch.device(m.scale.device)),
    "function mode": under(Calls),
    "dispatch mode": under(Operators),
    "saved tensors": under(lambda m: torch.autograd.graph.saved_tensors_hooks(lambda x: m.note(x) or x, lambda x: x)),
    "checkpoint": lambda m, y: checkpoint(lambda x: flatly(m, m.inner(x)) * x, y, use_reentrant=False),
    "reentrant checkpoint": lambda m, y: checkpoint(lambda x: flatly(m, m.inner(x)) * x, y, use_reentrant=True),
}


@pytest.mark.parametrize("name", LOOKS)
def test_what_the_models_code_sees(device, name):
    def middle(model, y):
        assert is_relaid(y) == hasattr(model, "_tilefold")
        z = LOOKS[name](model, y)
        return y if z is None else z

    assert_same(Around(middle), device)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_hooks_see(device):
    def prepare(model):
        model.first.register_forward_hook(lambda _, x, y: model.note(*x, y))
        model.inner.register_full_backward_hook(lambda _, dx, dy: model.note(*dx, *dy))
        model.last.register_backward_hook(lambda _, dx, dy: model.note(dx[0], *dy))

    assert_same(Around(lambda m, y: m.inner(m.inner(y).relu()).relu()), device, prepare=prepare)


@pytest.mark.parametrize("fails", [False, True])
def test_tensors_that_are_kept_are_restored(device, fails):
    def middle(model, y):
        model.kept = y, model.inner(y).relu()
        return 1 / 0 if fails else model.inner(model.kept[1])

    theirs = Around(middle).to(device)
    ours, x = convert(copy.deepcopy(theirs)), torch.randn(2, 3, 5, 5, device=device)
    results = []
    for model in (ours, theirs):
        with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
            loss = model(x).sum()
        assert not torch._C._len_torch_function_stack()
        results.append([*model.kept, *(() if fails else torch.autograd.grad(loss, model.kept))])
    for a, b in zip(*results, strict=True):
        assert (a.stride(), a._version) == (b.stride(), b._version)
        assert_close(a, b)


def test_a_change_to_a_saved_tensor_is_still_an_error(device):
    def middle(model, y):
        z = y.sigmoid()
        z.view(-1).mul_(2)
        return z

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(convert(Around(middle).to(device)), device)


def test_second_derivatives_reach_later_code_channels_first(device):
    theirs = Around(lambda m, y: y.tanh()).to(device)
    x, results = torch.randn(2, 3, 5, 5, device=device, requires_grad=True), []
    for model in (convert(copy.deepcopy(theirs)), theirs):
        y = model(x)
        dy = torch.ones_like(y, requires_grad=True)
        (slope,) = torch.autograd.grad(y, x, dy, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), (dy, x)))
    for a, b in zip(*results, strict=True):
        assert a.stride() == b.stride()
        assert_close(a, b)


def test_a_large_mean_costs_batch_norm_no_accuracy_on_cuda(device):
    if device == "cpu":
        pytest.skip("the CPU does not relay, for this reason")
    exact = Around(lambda m, y: batch_norm(m, y + 1000)).to(device)
    x = torch.randn(8, 3, 64, 64, device=device)
    ours, theirs = convert(copy.deepcopy(exact))(x), exact(x)
    expected = exact.double()(x.double())
    assert (ours - expected).norm() <= 3 * (theirs - expected).norm()


@pytest.mark.parametrize("name", ["batch norm", "residual", "max pooling", "group norm", "instance norm"])
def test_autocast(device, name):
    def middle(model, y):
        z = PASSING[name][0](model, y)
        model.note(y, z)
        return z

    exact = Around(middle).to(device)
    ours, theirs = convert(copy.deepcopy(exact)), copy.deepcopy(exact)
    got, wanted = (step(each, device, dtype=torch.float16) for each in (ours, theirs))
    assert ours.seen == theirs.seen
    for a, b, c in zip(got[:3], wanted, step(exact, device), strict=False):
        assert (a - c).norm() <= 3 * (b - c).norm()


@pytest.mark.parametrize("change", [lambda y: y.mul_(2), nn.ReLU(True), lambda y: y.view(-1).neg_().view(y.shape)])
def test_an_input_of_group_norm_may_be_changed_where_autocast_would_have_copied_it(device, change, monkeypatch):
    def middle(model, y):
        return F.group_norm(y if hasattr(model, "_tilefold") else y.clone(), 2) + change(y)

    monkeypatch.setattr(rules, "_is_cast", lambda x: True)
    assert_same(Around(middle), device)


def relays(model, x):
    model(x)
    return model.seen.pop()


def telling(model, y):
    model.seen.append(is_relaid(y))
    return y


def test_which_calls_relay(device):
    model, x = Around(telling).to(device), torch.randn(2, 3, 5, 5, device=device)
    assert relays(convert(model), x)
    assert relays(pickle.loads(pickle.dumps(model)), x)
    assert not checkpoint(relays, model, x, use_reentrant=False)
    with Calls(Around(None)):
        assert not relays(model, x)
    assert not relays(convert(model, fuse=False), x)
    assert not relays(convert(model, memory_format=torch.contiguous_format), x)


def test_the_cpu_does_not_relay():
    assert not relays(convert(Around(telling)), torch.randn(2, 3, 5, 5))


def test_the_compiler_still_knows_what_has_been_wrapped(device):
    def function(x):
        y = torch.vmap(torch.sin)(x) + training_programs.Flat.apply(x, lambda *_: None)
        return y.as_subclass(Subclass), torch.Tensor.as_subclass(y, Subclass), torch.empty(0).set_(y.detach())

    step(convert(Around(flatly).to(device)), device)
    x = torch.randn(3, 4, requires_grad=True)
    for a, b in zip(torch.compile(function, backend="eager", fullgraph=True)(x), function(x), strict=True):
        assert_close(a, b)


def test_a_part_that_is_recorded_within_a_training_call(device):
    def middle(model, y):
        with torch.no_grad():
            target = model.teacher(y)
        model.note(target)
        return model.student(y) - target

    model = Around(middle)
    model.teacher, model.student = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(2))
    assert_same(model, device)


def test_calls_on_several_threads(device):
    def run(model):
        return torch.autograd.grad(model(x).square().sum(), list(model.first.parameters()))

    theirs, x = (
        Around(lambda m, y: flatly(m, m.inner(F.relu(y))) + y).to(device),
        torch.randn(2, 3, 5, 5, device=device),
    )
    ours, wanted = convert(copy.deepcopy(theirs)), run(theirs)
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(run, [ours] * 30):
            assert_close(got[0], wanted[0])


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_collectives_and_distributed_data_parallel(device, monkeypatch):
    def middle(model, y):
        z = model.inner(y)
        group.allreduce([z]).wait()
        model.seen.append(is_relaid(z))
        return y + z.detach()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), world_size=1, rank=0)
    try:
        group, theirs = torch.distributed.group.WORLD, Around(middle).to(device)
        ours, x = convert(copy.deepcopy(theirs)), torch.randn(2, 3, 5, 5, device=device)
        for model in (ours, theirs):
            parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            parallel(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert ours.seen == [False]
    assert_close(ours.first.weight.grad, theirs.first.weight.grad)


@needs_cuda
def test_a_step_in_a_cuda_graph():
    theirs = Around(lambda m, y: F.group_norm(batch_norm(m, y).relu(), 2)).cuda()
    ours, x = convert(copy.deepcopy(theirs)), torch.randn(2, 3, 6, 10, device="cuda", requires_grad=True)
    ours = torch.cuda.make_graphed_callables(ours, (x.detach().clone().requires_grad_(),), allow_unused_input=True)
    got, wanted = ((y := model(x), *torch.autograd.grad(y.square().sum(), x)) for model in (ours, theirs))
    for a, b in zip(got, wanted, strict=True):
        assert a.stride() == b.stride()
        assert_close(a, b, 1e-4)


EXTENSION = """
#include <Python.h>
extern PyObject* THPVariableClass;
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "extension"};
PyMODINIT_FUNC PyInit_extension(void) { return THPVariableClass ? PyModuleDef_Init(&definition) : NULL; }
"""


def load_in_a_call(path):
    def middle(model, y):
        model.seen.append(is_relaid(y))
        importlib.util.module_from_spec(importlib.util.spec_from_file_location("extension", path))
        model.seen += [is_relaid(y), is_relaid(model.inner(y))]
        return y

    session.DEVICES.add("cpu")
    model = convert(Around(middle))
    for _ in range(2):
        model(torch.randn(2, 3, 5, 5))
    assert unseen.has_extension()
    assert model.seen == [True] + [False] * 5


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_nothing_is_relaid_once_a_native_extension_is_loaded(tmp_path):
    (tmp_path / "extension.c").write_text(EXTENSION)
    libraries, path = Path(torch.__file__).parent / "lib", tmp_path / "extension.so"
    options = "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", f"-L{libraries}", "-ltorch_python"
    subprocess.run(["cc", tmp_path / "extension.c", "-o", path, *options], check=True)
    code = f"import test_torch_layouts; test_torch_layouts.load_in_a_call({str(path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
