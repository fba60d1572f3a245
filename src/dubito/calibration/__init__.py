"""What ``calibrate`` learns once the draws are settled: the spread, the coverage and the risk."""
