"""What every other folder uses, with no knowledge of files or models."""
