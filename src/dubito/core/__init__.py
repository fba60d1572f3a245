"""What every other layer shares: protocols, running statistics, results and seeds."""
