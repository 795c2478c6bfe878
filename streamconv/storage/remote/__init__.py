"""URLs, through the client of each service. A client is an extra, and is imported only for its own URLs."""
