"""What release 0.2 did, for the tests that compare today's package with it."""
