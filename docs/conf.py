"""Sphinx's settings. `make docs` builds the site."""

project = html_title = "u3d-pyro"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "literal"
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_attr_annotations = False  # Tensor shapes such as *batch are not valid markup.
