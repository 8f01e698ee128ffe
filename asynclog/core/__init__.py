"""The data types that all stages share. No threads of their own, and no torch."""
