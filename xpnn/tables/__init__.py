"""One encoder from any frame to named, typed columns."""
