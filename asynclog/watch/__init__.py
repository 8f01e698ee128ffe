"""`logger.watch`: statistics of every layer at every step.

    the user's threads              |  the worker
    stepper, outputs -> sums -------|-> reading -> the ranks -> assembly -> table -> delivery
              losses -> steps ------|-> alarm                        spikes, heat map

`watcher` joins the parts on the left, `tables` those on the right, and users hold a `handle`.
"""
