"""What stands in for a model's `forward` and its regions', and decides what each call runs."""
