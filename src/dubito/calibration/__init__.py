"""What is learned from data once the draws are settled: spread, coverage, risk and novelty."""
