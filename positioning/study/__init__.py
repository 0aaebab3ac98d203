"""The studies of De Bast, Guevara and Pollin, on any datasets."""
