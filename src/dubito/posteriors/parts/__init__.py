"""What several posteriors share."""
