"""Places servers that already exist, with their groups and volumes."""
