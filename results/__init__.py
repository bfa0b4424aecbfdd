"""The result files of the CPU-sized studies, and the script that turns them into `docs/results.md`."""
