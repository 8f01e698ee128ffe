"""The benchmarks. docs/performance.md describes their method; `scripts/benchmark` runs them."""

import os

_NOWHERE = "http://127.0.0.1:9"

# A benchmark must reach no outside address.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_BASE_URL=_NOWHERE,
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=_NOWHERE,
)
