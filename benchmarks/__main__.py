"""Runs the benchmarks, on a GPU if there is one."""

import argparse
import os
import platform
import sys
import time
import traceback
import warnings
from pathlib import Path
from pkgutil import resolve_name

from benchmarks import report

PARTS = {
    "scripts": ("scripts:run", "Speed-up of whole training scripts, over the stock script"),
    "porting": ("scripts:porting", "Speed-up of ResNet-50 from removing one kind of wait"),
    "calls": ("calls:alone", "One call, timed alone"),
    "profile": ("calls:between_steps", "One call, between launch-bound steps"),
    "background": ("background:run", "CPU time of the logger's threads, in a steady state"),
    "timers": ("loops:on_the_device", "Timers and a captured log, on the device"),
    "measuring": ("calls:beside_a_log", "A timer or a count with its log, in a launch-bound loop"),
    "cpu": ("cpu:run", "CPU time of the whole process, against add_scalar"),
    "scale": ("scale:growth", "CPU time and memory at scale"),
    "idle": ("scale:idle", "An idle logger"),
    "loops": ("loops:run", "Step time over no logging"),
    "watch": ("layers:run", "Step time of real models, with every layer logged at every step"),
    "histogram": ("histogram:run", "One histogram, between launch-bound steps"),
    "frameworks": ("frameworks:run", "Step time inside frameworks"),
    "torchrun": ("shared_gpu:run", "Step time under torchrun"),
    "ranks": ("ranks:run", "Simulated ranks"),
    "reading": ("reading:run", "Reading 100 MB of JSON Lines"),
    "runs": ("reading:sweeps", "Reading a folder of runs, beside other readers"),
    "compare": ("reading:compare", "`asynclog compare --plot` on 100 runs of 100,000 steps"),
    "long-watch": ("long_watch:run", "The files of 100,000 watched steps of GPT-2, read back"),
}
DEFAULT_PARTS = [
    "calls",
    "profile",
    "background",
    "timers",
    "measuring",
    "cpu",
    "scale",
    "idle",
    "loops",
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {list(PARTS)}")
    parser.add_argument("--cpu", action="store_true", help="use no GPU")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--chart", type=Path, help="draw the step times to this PNG file")
    parser.add_argument("--show", type=Path, help="measure nothing: take this file's results")
    parser.add_argument("--models", nargs="+", help="for 'watch': names from benchmarks/models.py")
    parser.add_argument("--seconds", type=float, help="for 'watch': how long to time each model")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    results = report.load(options.show) if options.show else {}
    parts = options.parts or [part for part in PARTS if part in (results or DEFAULT_PARTS)]
    if options.show and (missing := set(parts) - set(results)):
        parser.error(f"{options.show} has no part {', '.join(missing)}")
    if options.chart and "loops" not in parts:
        parser.error("--chart draws the part 'loops'")

    if not options.show:
        results = _set_up(options.cpu)
    print(report.heading(results), flush=True)
    for part in parts:
        if not options.show:
            _measure(part, results, options)
        if options.json:
            report.save(results, options.json)
        print(f"\n{PARTS[part][1]} (took {results['seconds'][part]} s)")
        for table in report.tables(results, part):
            print(f"\n{table}", flush=True)
    if options.chart and "loops" not in results["failed"]:
        report.chart(results, options.chart)
    for part, error in results["failed"].items():
        print(f"\nThe part {part!r} failed, so do not trust its figures: {error}", file=sys.stderr)
    return bool(results["failed"])


def _set_up(on_the_cpu: bool) -> dict:
    """The results, so far with only what they are measured on."""
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # or the store warns of each nameless peer
    import torch

    from asynclog import AsyncLogger
    from asynclog.capture import extension

    warnings.filterwarnings("ignore", "asynclog: wandb advises")
    device = "cuda" if torch.cuda.is_available() and not on_the_cpu else "cpu"
    if device == "cpu":
        torch.set_num_threads(1)  # leave a core to the threads and processes that log
    else:
        torch.set_float32_matmul_precision("high")
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    with AsyncLogger(None) as logger:
        logger.log(torch.zeros((), device=device))
        return {
            "hardware": hardware,
            "device": device,
            "torch": torch.__version__,
            "python": platform.python_version(),
            "extension": extension.is_in_use(),
            "transfer": logger.transfer,
            "seconds": {},
            "failed": {},
        }


def _measure(part: str, results: dict, options: argparse.Namespace) -> None:
    """A part that fails, or is killed, keeps the rows that it has given."""
    began, results[part] = time.monotonic(), []
    choices = {"models": options.models, "seconds": options.seconds} if part == "watch" else {}
    try:
        run = resolve_name(f"benchmarks.{PARTS[part][0]}")
        for row in run(results["device"], options.quick, **choices):
            results[part].append(row)
            results["seconds"][part] = round(time.monotonic() - began)
            if options.json:
                report.save(results, options.json)
    except Exception as error:
        traceback.print_exc()
        results["failed"][part] = repr(error)
    results["seconds"][part] = round(time.monotonic() - began)


if __name__ == "__main__":
    sys.exit(main())
