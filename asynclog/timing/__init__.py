"""Timers, throughput and the progress bar: measurements that add no wait."""
