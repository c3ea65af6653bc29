"""Both versions of FSDP, as rewrites of one device's trace."""
