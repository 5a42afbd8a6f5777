"""Sphinx's settings for `make docs`. The source is the repository's root, so links work there too."""

project = "batchspool"
extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md"]
myst_heading_anchors = 3
suppress_warnings = ["misc.highlighting_failure"]
exclude_patterns = [".*", "out", "queue"]  # Or it would walk through them.
