"""An emulated server that runs Debian's kernel, its error tools and our sources."""
