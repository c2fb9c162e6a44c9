"""One microbatch: its loss, its numbers, and what is checked of them."""
