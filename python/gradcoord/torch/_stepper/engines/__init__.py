"""The wrappers that move gradients between ranks, and how each is made to sum."""
