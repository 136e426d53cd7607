"""Studies, statistics and figures of training runs, and the project's recorded runs."""
