"""The hold-out, the order of windows, mixtures and the DataModule."""
