"""Training while workers come and go: the in-process loop, and torchrun's back end."""
