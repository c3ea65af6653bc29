"""Rules for other packages' ops."""
