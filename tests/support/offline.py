"""Settings that keep the tests and the benchmarks from reaching any outside address."""

NOWHERE = "http://127.0.0.1:9"

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_ALLOW_OFFLINE_ARTIFACTS": "false",  # or an offline wandb 0.19 asks the server of tables
    "WANDB_BASE_URL": NOWHERE,
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": NOWHERE,
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # TRL's reports too
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # of datasets
    "GRADIO_ANALYTICS_ENABLED": "False",  # trackio has no telemetry but that of gradio and the hub
    "DVC_TEST": "true",  # the only variable that stops both its analytics and its update check
    "DVC_STUDIO_OFFLINE": "true",
    "ITERATIVE_DO_NOT_TRACK": "1",
    # torch's TCPStore asks the name server who each loopback peer is, which can take seconds.
    "RES_OPTIONS": "attempts:0",
}
