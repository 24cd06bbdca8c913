"""What a new input length costs on the CPU: the first call at each of many lengths, beside the second call."""

import statistics
import time

import torch

import tilefold
from harness.operands import empty

LENGTHS = 100
# Input and output channels, kernel, stride, and the first length.
LAYERS = [(256, 128, 16, 8, 1601), (64, 32, 4, 2, 25601), (1026, 1, 1024, 256, 501), (64, 32, 4, 2, 101)]


def main() -> None:
    print("| Channels | Kernel, stride | Lengths from | Second call | First call's excess |\n|---|---|--:|--:|--:|")
    for inputs, outputs, kernel, stride, first in LAYERS:
        layer = tilefold.ConvTranspose(torch.randn(inputs, outputs, kernel), stride=stride)
        longest = empty((1, inputs, first + LENGTHS), torch.float32, "cpu", channels_last=True).normal_()
        output = layer(longest)  # a fresh one for each length would time the allocator's page faults
        seconds, excesses = [], []
        for length in range(first, first + LENGTHS):
            x, y = longest[..., :length], output[..., : (length - 1) * stride + kernel]
            moments = [time.perf_counter()]
            for _ in range(2):
                layer(x, out=y)
                moments.append(time.perf_counter())
            seconds.append(moments[2] - moments[1])
            excesses.append(moments[1] - moments[0] - seconds[-1])
        second, excess = (1e6 * statistics.median(each) for each in (seconds, excesses))
        print(f"| {inputs} to {outputs} | {kernel}, {stride} | {first} | {second:.0f} | {excess:.0f} |")


if __name__ == "__main__":
    main()
