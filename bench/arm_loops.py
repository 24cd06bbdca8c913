"""Estimates the speed of the ARM int8 and bfloat16 inner loops without an ARM processor, by asking llvm-mca.

Needs aarch64-linux-gnu-g++, c++filt and llvm-mca. The estimates assume that every load hits the first-level cache.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FORMS = ("panel", "long panel", "planar", "lanewise")
PRODUCT = re.compile(r"\t(sdot|udot|smlal2?|usmmla|bfmmla)\s")
MULTIPLIES = {"sdot": 16, "udot": 16, "smlal": 4, "usmmla": 32, "bfmmla": 16}
SOURCES = {
    "int8/neon_dot": ["-march=armv8.2-a+dotprod", "-fno-schedule-insns"],
    "int8/neon": [],
    "matrix/neon": ["-march=armv8.2-a+i8mm+bf16", "-fno-schedule-insns"],
}


def output_of(command: list[str], text: str | None = None) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def inner_loops(assembly: str) -> Iterator[tuple[str, str, list[str]]]:
    """The instruction, the form and the shortest loop of the largest register block of each kernel."""
    largest: dict[tuple[str, str], tuple[int, list[str]]] = {}
    assembly = re.sub(r"(?m)^(#|//).*\n", "", assembly)  # the marks around inline assembly
    for function in output_of(["c++filt"], assembly).split("\t.type\t"):
        block = re.match(r".*multiply_blocks?<(?:.*?Form\)(\d), )?(\d+), (\d+)>", function)
        bodies = re.findall(r"(?m)^(\.L\d+):\n((?:\t.*\n)+?\tb\w+\t\1\n)", function) if block else []
        loops = [body.splitlines() for _, body in bodies if PRODUCT.search(body)]
        if block and loops:
            loop = min(loops, key=len)
            key, size = (
                (PRODUCT.findall("\n".join(loop))[0].rstrip("2"), FORMS[int(block[1] or 0)]),
                int(block[2]) * int(block[3]),
            )
            largest[key] = max(largest.get(key, (0, [])), (size, loop))
    for (instruction, form), (_, loop) in sorted(largest.items()):
        yield instruction, form, loop


def rate(multiplies: int, loop: list[str], program: str, cpu: str) -> str:
    """A dash where the processor lacks the instruction."""
    command = [program, "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=100"]
    done = subprocess.run(command, input="\n".join(loop) + "\n", capture_output=True, text=True, check=False)
    if "instruction requires" in done.stderr:
        return "-"
    if done.returncode != 0 or done.stderr:
        raise SystemExit(done.stderr)
    cycles = int(re.findall(r"Total Cycles:\s+(\d+)", done.stdout)[0]) / 100
    return f"{multiplies / cycles:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cpus = ["cortex-a55", "neoverse-n1", "neoverse-v1"]
    parser.add_argument("--cpus", nargs="+", default=cpus, help="as llvm-mca names them")
    parser.add_argument("--llvm-mca", default="llvm-mca", help="before version 17 it has no model of these Neoverses")
    args = parser.parse_args()
    for name, flags in SOURCES.items():
        command = ["aarch64-linux-gnu-g++", "-std=c++20", "-O2", "-Wno-psabi", "-Iinclude", "-Isrc", "-S", "-o", "-"]
        for instruction, form, loop in inner_loops(output_of([*command, *flags, f"src/cpu/microkernels/{name}.cpp"])):
            products = sum(bool(PRODUCT.match(line)) for line in loop)
            terms = products * MULTIPLIES[instruction]
            rates = ", ".join(f"{rate(terms, loop, args.llvm_mca, cpu)} on {cpu}" for cpu in args.cpus)
            print(f"{instruction:6} {form:10} {products} of {len(loop)} instructions; multiplies per cycle: {rates}")


if __name__ == "__main__":
    main()
