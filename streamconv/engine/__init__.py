"""The plan of every output byte. Writing it, and comparing stored values with it, in fixed buffers."""
