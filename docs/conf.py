"""Sphinx's settings. `ci/docs` builds the manual from the installed package, with no network."""

import nccl

project = "nccl4py for ROCm"
release = nccl.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3

# In a docstring, `name` is code, and a link if the reference has that name.
default_role = "py:obj"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "groupwise"
autodoc_preserve_defaults = True
# The compiled methods have no annotations at run time, so the signatures would be uneven.
autodoc_typehints = "none"

html_theme = "furo"
html_title = project
html_show_copyright = False
