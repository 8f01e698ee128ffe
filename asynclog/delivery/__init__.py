"""Fourth stage: reduce entries to points, and see that each sink gets each of them once."""
