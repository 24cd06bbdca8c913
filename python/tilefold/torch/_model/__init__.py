"""What is done to a whole model: converting, quantising and measuring it."""
