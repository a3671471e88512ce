"""The file to copy into Horizon's folder local/enabled."""
