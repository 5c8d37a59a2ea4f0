"""SurgWMBench's four baselines, which predict frames as well as points."""
