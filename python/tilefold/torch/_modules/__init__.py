"""What the modules of a converted model do when they are called."""
