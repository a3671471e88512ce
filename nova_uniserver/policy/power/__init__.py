"""The decisions that save power: margins, and which hosts are on."""
