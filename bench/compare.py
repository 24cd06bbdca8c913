"""Times a suite of layers with tilefold and with its peers, and gives a table, JSON and a chart.

tilefold runs with bias and ReLU and its weights packed beforehand; a peer runs the convolution alone. Channels-last is
compared with the peer in its faster layout, and channels-first with the peer in channels-first. Outputs are checked
before they are timed, and the exit status is 1 if one of tilefold's was wrong or could not be computed.
A CARAFE layer's peer is the unfold form in PyTorch. In int8, the peers are the quantised operators of PyTorch and ONNX
Runtime, with their errors, and on CUDA tilefold itself in fp16. The peer of a gradient is PyTorch's
convolution_backward, and that of a layer with `upsample` is PyTorch's interpolate and convolution.

    compare.py bench/workloads/cpu.jsonl --json cpu.json --chart cpu.svg
    compare.py bench/workloads/gpu.jsonl --device cuda --precision fp16 bf16 fp16/channels-first tf32
    compare.py bench/workloads/gpu.jsonl --passes input_gradient weight_gradient
    compare.py --redraw cpu.json --markdown cpu.md --chart cpu.svg
"""

import argparse
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from harness.report import libraries_in, markdown, speedup
from harness.results import Results, Row
from harness.suite import LAYOUTS, PASSES, PRECISIONS, CarafeLayer, Config, Layer, matches, read_suite

PEER_NAMES = {"cpu": ("pytorch", "onnxruntime", "openvino", "ncnn"), "cuda": ("cudnn",)}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("suite", nargs="?", type=Path, help="a file with one layer per line, as in bench/workloads")
    add("--device", choices=PEER_NAMES, help="default: cuda if there is a GPU")
    add("--layers", nargs="+", default=[], metavar="PATTERN", help="parts of names, wildcards, or an operator")
    add(
        "--precision",
        "--dtype",
        nargs="+",
        metavar="MODE[/LAYOUT]",
        help=f"any of {', '.join(PRECISIONS)}; default: fp32 on the CPU and fp16 on CUDA",
    )
    add("--passes", nargs="+", choices=PASSES, default=["forward"], help="gradients is the other two in one call")
    add("--layout", choices=LAYOUTS, default=LAYOUTS[0], help="of the input and the output")
    add("--peers", nargs="*", metavar="PEER", help=f"of {PEER_NAMES}; default: all; no name: none")
    add("--threads", type=int, help="for every CPU library; default: PyTorch's")
    add("--turn", type=float, metavar="SECONDS", help="of each library's three turns on the CPU; default: 0.03")
    add("--algorithm", help="pins one of tilefold's algorithms")
    add("--packing", action="store_true", help="also time tilefold with the weights packed on every call")
    add("--reuse-peers", nargs="+", type=Path, default=[], metavar="JSON", help="take peers' times from earlier runs")
    add("--reuse-for", nargs="+", default=["*"], metavar="PATTERN", help="only for these layers")
    add("--no-autotune", nargs="+", default=[], metavar="PATTERN", help="layers on which cuDNN does not autotune")
    add("--json", type=Path, help="written after each layer")
    add("--resume", action="store_true", help="go on from what --json holds; done by itself after a GPU fault")
    add("--markdown", type=Path, help="also write the tables here")
    add("--chart", type=Path, help="an .svg, .png or .pdf file")
    add("--summary", action="store_true", help="leave the layers' own lines out of the tables")
    add("--redraw", type=Path, metavar="JSON", help="measure nothing: report saved results")
    return parser


def open_device(args: argparse.Namespace) -> Any:
    import torch

    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    known = PEER_NAMES[args.device]
    peers = known if args.peers is None else [name.lower() for name in args.peers]
    if not set(peers) <= set(known):
        raise ValueError(f"--peers is {' '.join(peers)}, but those on {args.device} are {', '.join(known)}")
    if args.threads is not None and args.threads < 1:
        raise ValueError(f"--threads is {args.threads}, but must be at least 1")
    if args.device == "cuda":
        from harness.gpu import Gpu

        return Gpu(args.algorithm, args.packing, peers, args.no_autotune)
    from harness import cpu

    cpu.TURN_SECONDS = args.turn or cpu.TURN_SECONDS
    try:
        return cpu.Cpu(args.algorithm, args.packing, peers, args.threads)
    except ModuleNotFoundError as error:
        raise ValueError(f"{error.name} is not installed: install it, or leave it out with --peers") from None


def begin(args: argparse.Namespace, device: Any, configs: list[Config]) -> Results:
    import tilefold

    if args.resume and args.json.exists():
        results = Results.load(args.json)
        if results.machine != device.machine:
            raise ValueError(f"{args.json} is from {results.machine}, but this is {device.machine}")
    else:
        versions = {"tilefold": tilefold.__version__} | device.versions
        results = Results(shlex.join(sys.argv), device.machine, versions, {}, device.bytes_per_second())
    for config in configs:
        if config.precision not in results.peak_flops:
            results.peak_flops[config.precision] = device.peak_flops(config)
    return results


def new_row(layer: Layer | CarafeLayer, config: Config, results: Results) -> Row:
    size = layer.elements * {"float32": 4, "int8": 1}.get(config.dtype, 2)
    flops = layer.flops * max(sum(PASSES[config.step]), 1)
    floor = max(flops / results.peak_flops[config.precision], size / results.bytes_per_second)
    return Row(layer.name, layer.op, str(config), str(layer), layer.groups, flops, floor)


def can_run(layer: Layer | CarafeLayer, config: Config) -> bool:
    return (isinstance(layer, Layer) and not layer.upsample) or not (config.backward or config.dtype == "int8")


def reusable_rows(args: argparse.Namespace, machine: str) -> dict[tuple[str, str, str], Row]:
    rows: dict[tuple[str, str, str], Row] = {}
    for path in args.reuse_peers:
        earlier = Results.load(path)
        if earlier.machine != machine:
            print(f"not reusing {path}: it is from {earlier.machine}, but this is {machine}", file=sys.stderr)
            continue
        chosen = [row for row in earlier.rows if row.peers and matches(row.layer, args.reuse_for)]
        rows |= {(row.op, row.shape, row.config): row for row in chosen}
    return rows


def show_progress(row: Row, elapsed: float) -> None:
    ratio = speedup(row, libraries_in([row]))
    outcome = f"{row.seconds * 1e6:9.1f} us" + (f" {ratio:6.2f}x" if ratio else "") if row.seconds else row.failure
    print(f"[{elapsed:4.0f} s] {row.layer:20} {row.config:20} {outcome} {row.algorithm}", file=sys.stderr, flush=True)


def measure(args: argparse.Namespace) -> Results:
    start = time.monotonic()
    layers = read_suite(args.suite, args.layers)
    device = open_device(args)
    modes = args.precision or ["fp16" if args.device == "cuda" else "fp32"]
    configs = list(dict.fromkeys(Config.parse(mode, args.layout, step) for mode in modes for step in args.passes))
    reusable = reusable_rows(args, device.machine)
    results = begin(args, device, configs)
    done = {(row.layer, row.config) for row in results.rows}
    layers = [layer for layer in layers if any((layer.name, str(config)) not in done for config in configs)]
    device.prepare([layer for layer in layers if isinstance(layer, Layer)], configs)
    for layer in layers:
        rows = {each: new_row(layer, each, results) for each in configs if (layer.name, str(each)) not in done}
        rows = {each: row for each, row in rows.items() if can_run(layer, each)}
        for row in rows.values():
            if earlier := reusable.get((row.op, row.shape, row.config)):
                row.use_peers_of(earlier)
        if isinstance(layer, Layer):
            device.measure(layer, rows)
        else:
            for config, row in rows.items():
                with row.noting_failure():
                    device.measure_carafe(layer, config, row)
        for row in rows.values():
            results.rows.append(row)
            show_progress(row, time.monotonic() - start)
        if args.json:
            results.save(args.json)
        if device.is_lost():
            if not args.json:
                print("a fault has stopped the GPU; with --json the run would go on", file=sys.stderr)
                break
            os.execv(sys.executable, [*sys.orig_argv, "--resume"])
    return results


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if (args.suite is None) == (args.redraw is None):
        parser.error("give either a suite or --redraw")
    if args.resume and not args.json:
        parser.error("--resume needs --json")
    if args.chart and args.chart.suffix.lower() not in (".svg", ".png", ".pdf"):
        parser.error(f"--chart is {args.chart}, but must end in .svg, .png or .pdf")
    try:
        for path in filter(None, (args.json, args.markdown, args.chart)):
            path.parent.mkdir(parents=True, exist_ok=True)
        results = Results.load(args.redraw) if args.redraw else measure(args)
        tables = markdown(results, layers=not args.summary)
        print(tables, end="")
        if args.markdown:
            args.markdown.write_text(tables, encoding="utf-8")
        if args.chart:
            from harness.chart import draw

            draw(results, args.chart)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return int(any(row.failure for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
