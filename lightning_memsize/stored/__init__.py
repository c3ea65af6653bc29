"""What users keep in files, and how each earlier format is read. tests/samples has one file of each."""
