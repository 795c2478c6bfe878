"""From named arrays to the weights of one family, and what those weights show of themselves."""
