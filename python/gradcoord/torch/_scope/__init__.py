"""The scope of a forward pass's differentiable collectives."""
