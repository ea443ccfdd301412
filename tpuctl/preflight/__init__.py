"""What can be known about a deployment before a TPU is requested."""
