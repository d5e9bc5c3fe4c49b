"""What the training and the inference modules share."""
