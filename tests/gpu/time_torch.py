"""Times torch's foreach norm and clip on the models that `gpu_check --sizes` writes to stdin.

The one argument is the device, by default "cuda".
"""

import statistics
import sys
import time

import torch

RUNS = 21


def milliseconds(work, device):
    times = []
    for _ in range(RUNS + 1):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def time_model(sizes, dtype, device):
    parameters = [torch.empty(size, dtype=dtype, device=device) for size in sizes]
    for parameter in parameters:
        parameter.grad = 1e-3 * torch.randn_like(parameter)
    gradients = [parameter.grad for parameter in parameters]
    norm = milliseconds(
        lambda: torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))), device
    )
    clip = milliseconds(
        lambda: torch.nn.utils.clip_grad_norm_(parameters, 0.1, foreach=True), device
    )
    return f"norm {norm:7.3f}  norm and clip {clip:7.3f}"


def main():
    device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda")
    print(f"\ntorch {torch.__version__} on {device}, median milliseconds:")
    for line in sys.stdin:
        name, *sizes = line.split()
        for dtype in ("float32", "bfloat16"):
            try:
                times = time_model(map(int, sizes), getattr(torch, dtype), device)
            except torch.cuda.OutOfMemoryError:
                times = "skipped: out of memory"
            print(f"{name:11} {dtype:9} {times}")


if __name__ == "__main__":
    main()
