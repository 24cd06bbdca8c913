"""`memory_limit`: the same result within the limit, or a refusal that names the least."""

import copy
import os
import pickle
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import programs
import tilefold.torch as tt
from tilefold.torch._capture import room, session
from tilefold.torch._model.watch import peak_bytes

SEEDS = int(os.environ.get("TILEFOLD_TEST_SEEDS", "40"))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
pytestmark = pytest.mark.usefixtures("no_grad", "without_tf32")


class Decoder(nn.Module):
    def __init__(self, norms=True, padding_mode="zeros", middle=lambda x: x):
        super().__init__()

        def conv(given, made):
            return nn.Conv2d(given, made, 3, padding=1, padding_mode=padding_mode)

        def half():
            return nn.GroupNorm(4, 16) if norms else nn.Identity(), nn.SiLU(), conv(16, 16)

        self.first, self.last, self.middle = conv(4, 16), conv(16, 3), middle
        self.ups = nn.ModuleList(conv(16, 16) for _ in range(2))
        self.blocks = nn.ModuleList(nn.Sequential(*half(), *half()) for _ in range(2))

    def forward(self, x):
        x = self.middle(self.first(x))
        for up, block in zip(self.ups, self.blocks, strict=True):
            x = up(F.interpolate(x, scale_factor=2))
            x = x + block(x)
        return self.last(x)


def attend(x):
    rows = x.flatten(2).transpose(1, 2).contiguous()[:, None]
    return x + F.scaled_dot_product_attention(rows, rows[:, :, :8], rows[:, :, :8])[:, 0].transpose(1, 2).reshape(
        x.shape
    )


class Causal(nn.Module):
    """Decodes frame by frame, and keeps each layer's last input as Wan's decoder does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv3d(n, 8, (2, 3, 3), padding=(0, 1, 1)) for n in (2, 8, 8, 8))
        self.past = []

    def forward(self, x):
        self.past, frames = [None] * len(self.layers), []
        for frame in x.split(1, 2):
            for i, layer in enumerate(self.layers):
                before, self.past[i] = self.past[i], frame.clone()
                frame = layer(torch.cat([frame if before is None else before, frame], 2)).tanh()
            frames.append(frame[:, :1].cumsum(-1))
        self.past = []
        return torch.cat(frames, 2)


class Tiled:
    """Counts the steps of a call that run in tiles."""

    def __init__(self, call):
        self.count = 0
        token = session.WATCHER.set(self)
        try:
            self.result = call()
        finally:
            session.WATCHER.reset(token)

    def run(self, program, launch):
        self.count += sum(" tiles" in words for _, words, _ in program.runner.describe())
        return launch()

    def broke(self, function):
        pass


def limited(model, limit, **options):
    return tt.convert(copy.deepcopy(model), memory_limit=limit, **options)


def refusal(model, x, limit=1000):
    with pytest.raises(ValueError, match=f"memory_limit is {limit} bytes, but this call needs at least") as caught:
        limited(model, limit)(x)
    return int(re.search(r"at least (\d+)", str(caught.value))[1]), str(caught.value)


def assert_keeps(model, x, limit, **options):
    ours = limited(model, limit, **options)
    torch.testing.assert_close(ours(x), model(x), rtol=1e-4, atol=1e-4)
    rounding = 0 if x.is_cpu else 2 << 20  # by PyTorch's allocator
    assert peak_bytes(lambda: ours(x), x.device) <= limit + rounding


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("norms", "padding_mode"), [(True, "zeros"), (False, "reflect"), (False, "replicate"), (True, "circular")]
)
def test_a_decoder_keeps_a_quarter_of_eagers_peak(device, norms, padding_mode):
    model, x = Decoder(norms, padding_mode).to(device), torch.randn(1, 4, 75, 64, device=device)
    assert_keeps(model, x, peak_bytes(lambda: model(x), x.device) // 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inference", [False, True])
def test_the_refusal_names_the_least_for_the_whole_call(device, inference):
    model, x = Decoder(middle=attend).to(device), torch.randn(1, 4, 96, 96, device=device)
    with torch.inference_mode(inference), torch.no_grad():
        least, words = refusal(model, x)
        assert "may need more" not in words
        assert_keeps(model, x, least)
        assert least * 3 // 4 < refusal(model, x, least * 3 // 4)[0] <= least


@pytest.mark.parametrize("device", DEVICES)
def test_the_models_own_caches_are_counted_and_named(device):
    model, x = Causal().to(device), torch.randn(1, 2, 3, 256, 256, device=device)
    least, words = refusal(model, x)
    assert re.search(r"the model's own code holds there: 6\.\d MiB in Causal\.past", words)
    assert least < (2 * 6.5 + 2) * 2**20  # less than the old caches, the new ones and a frame
    assert_keeps(model, x, least)


def test_random_programs_see_no_difference_in_the_smallest_tiles(monkeypatch):
    monkeypatch.setattr(room, "shortage", lambda program: 0)
    for seed in range(SEEDS):
        programs.check(seed, tt.convert)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # their threads are refused too
def test_random_programs_see_no_difference_under_a_limit_and_are_refused_in_its_words():
    for seed in range(SEEDS):
        programs.check(seed, lambda model: tt.convert(model, memory_limit=2**30), inference=seed % 5 == 0)
        model = programs.Program(seed, True)
        x = model.example()
        if all(each.untyped_storage() is x.untyped_storage() for each in copy.deepcopy(model)(x)[0]):
            continue  # it makes only views
        least, words = refusal(model, model.example(), 1)
        if "may need more" not in words:
            limited(model, least)(model.example())


def test_a_rehearsal_shows_the_model_no_value():
    seen = torch.zeros(1)
    for middle in (lambda x: x * x.max().item(), lambda x: (seen.copy_(x.amax()[None]), x)[1]):
        assert "may need more" in refusal(Decoder(middle=middle), torch.randn(1, 4, 16, 16))[1]
    assert seen.item() == 0


def test_a_models_own_error_is_not_taken_for_a_refusal():
    with pytest.raises(ZeroDivisionError):
        limited(Decoder(middle=lambda x: 1 / 0), 1000)(torch.randn(1, 4, 16, 16))


def test_what_a_refused_call_leaves_behind_says_so():
    kept = []
    refusal(Decoder(middle=lambda x: (kept.append(x), x)[1]), torch.randn(1, 4, 16, 16))
    with pytest.raises(RuntimeError, match="memory_limit is 1000"):
        kept[0].sum()


def test_what_pytorch_allocates_counts_too():
    model = Decoder(middle=lambda x: x + torch.ones(4 << 20).sum())
    assert refusal(model, torch.randn(1, 4, 8, 8), 8 << 20)[0] >= 16 << 20


@pytest.mark.parametrize("device", DEVICES)
def test_a_longer_input_takes_no_more_beside_its_result(device):
    layers = nn.Conv1d(64, 64, 7, padding=3), nn.ELU(), nn.ConvTranspose1d(64, 32, 8, 4, 2), nn.ELU()
    model = nn.Sequential(*layers, nn.Conv1d(32, 1, 7, padding=9, dilation=3)).to(device)
    for length in (8_000, 80_000):
        assert_keeps(model, torch.randn(1, 64, length, device=device), 16 * length + (3 << 20))


def test_a_large_input_that_the_model_changes_is_read_as_it_was():
    class Overwrites(Decoder):
        def forward(self, x):
            x = x.clone()
            y = super().forward(x)
            x.zero_()
            return y

    assert_keeps(Overwrites(), torch.randn(1, 4, 136, 128), 24 << 20)


def test_frozen_weights_copies_and_pickles_keep_the_limit():
    model, x = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 1, 3)), torch.randn(1, 1, 300, 200)
    ours = limited(model, 3e6, frozen=True)
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        tiled = Tiled(lambda each=each: each(x))
        assert tiled.count > 0
        torch.testing.assert_close(tiled.result, model(x))
    assert Tiled(lambda: tt.convert(ours)(x[:, :, :99])).count == 0


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"memory_limit": "1GB"}, TypeError, "memory_limit is '1GB', but must be a number of bytes"),
        ({"memory_limit": True}, TypeError, "memory_limit is True"),
        ({"memory_limit": 0.5}, ValueError, "memory_limit is 0.5, but must be from 1"),
        ({"memory_limit": float("nan")}, ValueError, "memory_limit is nan"),
        ({"memory_limit": 2**63}, ValueError, "must be from 1 to 2"),
        ({"memory_limit": 10**400}, ValueError, "must be from 1 to 2"),
        ({"memory_limit": 2**30, "fuse": False}, ValueError, "fuse is False"),
    ],
)
def test_a_bad_limit_is_refused_and_changes_nothing(options, error, words):
    model = Decoder()
    with pytest.raises(error, match=words):
        tt.convert(model, **options)
    assert type(model) is Decoder


def test_a_limit_that_would_not_apply_is_not_silent():
    with pytest.raises(ValueError, match="no module of it would record"):
        tt.convert(nn.Conv2d(1, 1, 1), memory_limit=2**30)
    model, x = limited(Decoder(), 2**30), torch.randn(1, 4, 8, 8)
    with torch.enable_grad(), pytest.warns(UserWarning, match="memory_limit does not hold"):
        model(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(x)


def test_with_no_limit_a_graph_tiles_just_where_memory_is_short(monkeypatch):
    model, x = Decoder(), torch.randn(1, 4, 48, 48)
    ours = tt.convert(copy.deepcopy(model))
    monkeypatch.setattr(room, "_LEAST_BYTES_TO_ASK", 1 << 10)
    for free, tiles in ((1 << 30, False), (4 << 20, True), (0, True), (1 << 30, False)):
        monkeypatch.setattr(room, "free_bytes", lambda device, enough, free=free: free)
        emptied = []
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda emptied=emptied: emptied.append(True))
        tiled = Tiled(lambda: ours(x))
        assert (tiled.count > 0) == tiles == bool(emptied)
        torch.testing.assert_close(tiled.result, model(x), rtol=1e-4, atol=1e-4)
        assert not free or peak_bytes(lambda: ours(x), x.device) <= free


def test_free_memory_is_the_allocators_whole_segments_and_what_the_process_may_still_take(monkeypatch):
    def stats(device):
        sizes = {"reserved": 500, "active": 300, "inactive_split": 50}
        return {f"{name}_bytes": {"all": {"current": size}} for name, size in sizes.items()}

    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", stats)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (400, 1000))
    for fraction, enough, free in ((1.0, 100, 150), (1.0, 200, 550), (0.6, 200, 250), (0.25, 200, 150)):
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device, fraction=fraction: fraction)
        assert room.free_bytes(torch.device("cuda", 0), enough) == free


@needs_gpu
def test_a_call_that_would_not_fit_in_the_gpu_tiles_by_itself():
    model, x = tt.convert(Decoder().cuda()), torch.randn(1, 4, 1024, 1024, device="cuda")
    for _ in range(3):  # after which its graph starts early
        wanted = model(x).cpu()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (2 << 30)) / total)
    try:
        torch.testing.assert_close(model(x).cpu(), wanted, rtol=1e-4, atol=1e-4)
        assert Tiled(lambda: model(x)).count > 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
