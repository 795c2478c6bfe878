"""What `verify` compares besides the values: the tensors' names, the settings and the small files."""
