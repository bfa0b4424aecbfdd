"""The parts of a study: its plan of runs, their training, and the tables and the report of their results."""
