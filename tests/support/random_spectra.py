"""Random calls of the operations on frames and spectra."""
