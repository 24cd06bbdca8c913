"""Estimates the speed of the ARM int8 inner loops without an ARM processor: compiles them, and asks llvm-mca.

Needs aarch64-linux-gnu-g++, c++filt and llvm-mca. The estimates assume that every load hits the first-level cache.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FORMS = ("panel", "long panel", "planar", "lanewise")
PRODUCT = re.compile(r"\t(sdot|udot|smlal2?)\s")
SOURCES = {"neon_dot": ["-march=armv8.2-a+dotprod", "-fno-schedule-insns"], "neon": []}


def output_of(command: list[str], text: str | None = None) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def inner_loops(assembly: str) -> Iterator[tuple[str, str, list[str]]]:
    """The instruction, the form and the shortest loop of the largest register block of each kernel."""
    largest: dict[tuple[str, str], tuple[int, list[str]]] = {}
    assembly = re.sub(r"(?m)^(#|//).*\n", "", assembly)  # the marks around inline assembly
    for function in output_of(["c++filt"], assembly).split("\t.type\t"):
        block = re.match(r".*multiply_blocks<.*?Form\)(\d), (\d+), (\d+)>", function)
        bodies = re.findall(r"(?m)^(\.L\d+):\n((?:\t.*\n)+?\tb\w+\t\1\n)", function) if block else []
        loops = [body.splitlines() for _, body in bodies if PRODUCT.search(body)]
        if block and loops:
            loop = min(loops, key=len)
            key, size = (PRODUCT.findall("\n".join(loop))[0][:5], FORMS[int(block[1])]), int(block[2]) * int(block[3])
            largest[key] = max(largest.get(key, (0, [])), (size, loop))
    for (instruction, form), (_, loop) in sorted(largest.items()):
        yield instruction, form, loop


def cycles(loop: list[str], cpu: str) -> float:
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=100"]
    return int(re.findall(r"Total Cycles:\s+(\d+)", output_of(command, "\n".join(loop) + "\n"))[0]) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", nargs="+", default=["cortex-a55", "neoverse-n1"], help="as llvm-mca names them")
    cpus = parser.parse_args().cpus
    for name, flags in SOURCES.items():
        command = ["aarch64-linux-gnu-g++", "-std=c++20", "-O2", "-Wno-psabi", "-Iinclude", "-Isrc", "-S", "-o", "-"]
        for instruction, form, loop in inner_loops(
            output_of([*command, *flags, f"src/cpu/microkernels/int8/{name}.cpp"])
        ):
            products = sum(bool(PRODUCT.match(line)) for line in loop)
            terms = products * (4 if instruction == "smlal" else 16)
            rates = ", ".join(f"{terms / cycles(loop, cpu):.1f} on {cpu}" for cpu in cpus)
            print(f"{instruction:5} {form:10} {products} of {len(loop)} instructions; multiplies per cycle: {rates}")


if __name__ == "__main__":
    main()
