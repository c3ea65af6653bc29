"""What users read and see: the report, warnings, errors and the picture."""
