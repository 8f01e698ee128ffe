"""`logger.watch` logs statistics of every layer at every optimizer step.

    the user's threads              |  the worker
    stepper, outputs -> sums -------|-> reading -> the ranks -> matching -> observer -> views
              losses -> steps ------|-> alarm                               spikes, heatmap

`watcher` connects the parts on the left, and users hold a `handle`.
"""
