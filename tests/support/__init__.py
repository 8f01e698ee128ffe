"""What the tests share: readers of the real destinations, a test device, child processes."""
