"""What a plan would take in bytes and in time, on real or described hardware. Pure: it opens no device."""
