"""What `check` draws: the class balance, and a sheet of training images."""
