"""What the ranks share: the default job, failing together, and breaking the tensor engine."""
