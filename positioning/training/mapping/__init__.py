"""Fitting the radio map and the coverage mask to training samples."""
