"""URLs, through fsspec. Imported only when one is used, as its packages are extras."""
