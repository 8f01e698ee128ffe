"""These modules adapt training frameworks. Each imports its framework.

`feed` takes a framework's reports into an AsyncLogger, and `relay` to the user's own trackers.
"""
