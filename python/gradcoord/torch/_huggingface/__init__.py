"""What gradcoord.torch.huggingface needs to know of transformers."""
