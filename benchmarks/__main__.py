"""Runs the benchmarks, on a GPU if there is one."""

import argparse
import json
import platform
import time
import warnings
from pathlib import Path
from pkgutil import resolve_name

import torch

from benchmarks import report

PARTS = {
    "calls": ("calls:alone", "One call, timed alone"),
    "profile": ("calls:between_steps", "One call, between launch-bound steps"),
    "timers": ("calls:timers_on_the_device", "Timers, on the device"),
    "cpu": ("calls:cpu_times", "CPU time of the whole process, against add_scalar"),
    "scale": ("scale:growth", "CPU time and memory at scale"),
    "idle": ("scale:idle", "An idle logger"),
    "loops": ("loops:run", "Step time over no logging"),
    "frameworks": ("frameworks:run", "Step time inside frameworks"),
    "torchrun": ("shared_gpu:run", "Step time under torchrun"),
    "ranks": ("ranks:run", "Simulated ranks"),
}
DEFAULT_PARTS = ["calls", "profile", "timers", "cpu", "scale", "idle", "loops"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", default=DEFAULT_PARTS, help=f"any of {list(PARTS)}")
    parser.add_argument("--cpu", action="store_true", help="use no GPU")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--chart", type=Path, help="draw the step times to this PNG file")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if options.chart and "loops" not in options.parts:
        parser.error("--chart draws the part 'loops'")

    warnings.filterwarnings("ignore", "asynclog: wandb advises")
    device = "cuda" if torch.cuda.is_available() and not options.cpu else "cpu"
    if device == "cpu":
        torch.set_num_threads(1)  # leave a core to the threads and processes that log
    else:
        torch.set_float32_matmul_precision("high")
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    print(f"{hardware}, torch {torch.__version__}, Python {platform.python_version()}")
    results = {"hardware": hardware, "torch": torch.__version__}
    for part in options.parts:
        function, title = PARTS[part]
        began = time.monotonic()
        rows = results[part] = resolve_name(f"benchmarks.{function}")(device, options.quick)
        print(f"\n{title} (took {time.monotonic() - began:.0f} s)")
        views = ("ratio", "step_ms", "drain_ms") if part == "loops" else ()
        for shown in [report.pivot(rows, view) for view in views] or [rows]:
            print(f"\n{report.table(shown)}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if options.chart:
        report.chart(results, options.chart)


if __name__ == "__main__":
    main()
