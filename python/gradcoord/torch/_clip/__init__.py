"""The drop-in for torch's clip_grad_norm_."""
