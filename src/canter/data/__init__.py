"""The one reader of logged data, for training and for estimates. It runs nothing that a file names."""
