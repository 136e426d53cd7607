"""`cagnet benchmark`: our timings beside those of the baselines."""
