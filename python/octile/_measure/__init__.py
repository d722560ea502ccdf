"""Products to measure, and how they are checked and timed. The benchmark and tuning share it."""
