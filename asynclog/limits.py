"""These are the limits and intervals that users meet, or that several stages share.

A bound that matters to one module alone is defined in that module.
"""

# For one logger, of all kinds together: core/names.py counts them. Each needs an id of 16 bits.
# NumPy sorts those in linear time, and wider ids would not fit the 64 bytes of a queued value.
MAX_NAMES = 2**16 - 1
MAX_NAME_LENGTH = 1_000
MAX_NESTING = 16
MAX_VALUES_PER_CALL = 10_000
MAX_VECTOR_LENGTH = 1_000  # of a vector or a list in a mapping, where each element gets a name
MAX_CONFIG_ENTRY_SIZE = 10_000  # elements of one container, or characters of one object's text
MAX_CONFIG_PARTS = 100_000
MAX_BINS = 512  # wandb's limit
MAX_STEP = 2**63 - 1
LAST_TIME = 2.0**37  # of a saved row: the year 6325. A time in milliseconds is beyond it
# In reading, of a line or an event. It is protobuf's limit, as images and text have no other.
MAX_ROW_BYTES = 2 * 2**30
MAX_DAMAGE_BYTES = 64 * 2**20  # in one stretch: a reader looks no further for the next row

# Between `log` and the worker. Past either bound, the call waits for the device.
# The ring is sized for the first: capture/backpressure.py has the sum.
MAX_VALUES_IN_FLIGHT = 200_000
MAX_MEDIA_BYTES_IN_FLIGHT = 256 * 2**20

# For each sink. An hour of 32 metrics at 100 steps a second takes 374 MiB.
DEFAULT_BACKLOG_BYTES = 512 * 2**20
# For all sinks of a logger together.
DEFAULT_SPILL_BYTES = 10 * 2**30
DEFAULT_SPILL_DIR = "asynclog-spill"

# wandb and MLflow get at most this many of a watch's names, once per window. That is 3% of
# wandb's advised rate of values.
MAX_DOWNSAMPLED_NAMES = 500
DOWNSAMPLING_WINDOW_S = 10.0

TICK_S = 0.7  # the worker wakes this often: every wake-up takes the GIL from the loop
ROUND_S = 0.5  # ranks talk to the store this often
HOLD_S = 2.0  # the newest step waits this long for further values
STALL_S = 30.0  # `flush` and `close` give up after this long without progress
# After SIGTERM, which schedulers follow with SIGKILL in 30 s: the limit without progress, the
# limit in all since the signal, and the least time that a logger gets, however late it closes.
SIGTERM_STALL_S = 5.0
SIGTERM_TOTAL_S = 15.0
SIGTERM_LEAST_S = 3.0
RANK_TIMEOUT_S = 20.0
SUMMARY_TIMEOUT_S = 300.0
# A GPU is reported as hung once a value has waited this long, and for this many usual steps.
GPU_HANG_S = 120.0
GPU_HANG_STEPS = 10
