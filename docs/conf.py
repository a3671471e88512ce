"""Sphinx's settings for the manual."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))

project = "nova-uniserver"
extensions = [
    "cliff.sphinxext",
    "lifecycle",
    "oslo_config.sphinxext",
    "sphinx.ext.autosectionlabel",
    "sphinx.ext.graphviz",
]
exclude_patterns = ["_build"]
highlight_language = "none"
html_show_copyright = False
html_theme_options = {"page_width": "1200px"}
# Or two hyphens before an option's name would become a dash.
smartquotes = False
autosectionlabel_prefix_document = True
autosectionlabel_maxdepth = 2
autoprogram_cliff_application = "nova-uniserver"
autoprogram_cliff_ignored = [
    *("--help", "--format", "--column", "--max-width", "--fit-width", "--print-empty"),
    *("--quote", "--noindent", "--prefix", "--variable"),
    *("--sort-column", "--sort-ascending", "--sort-descending"),
]
graphviz_output_format = "svg"
