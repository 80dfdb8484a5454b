"""Models that are more than a mean: any law, any loss and any recursion, written in torch."""
