"""Sphinx's settings. `sphinx-build -W docs build/site` builds the site, and fetches nothing."""

import re
import sys
from typing import Any

import torchsparse_ts

sys.modules["torchsparse_ts.plot"] = torchsparse_ts.plot  # so that plots are listed by their public names

project = "torchsparse_ts"
release = torchsparse_ts.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
]
templates_path = ["_templates"]
html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["wrap.css"]
smartquotes_action = "D"  # Only dashes: settings such as "auto" stay as they are typed.
html_show_copyright = False
myst_heading_anchors = 3

default_role = "literal"  # Docstrings put code between single backticks.
add_module_names = False
autodoc_typehints = "none"
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": ".",
    "ignore_pattern": "first_fit",  # It draws nothing, since it must run without matplotlib.
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "write_computation_times": False,
    "abort_on_example_error": True,
    "capture_repr": (),
}

# Outside backticks, what reStructuredText would take for markup: |x|, *batch and coef_.
MARKUP = re.compile(r"(`[^`]*`|\*\*\w+\*\*|\\.)|([|*]|(?<=\w)_\b)")


def as_plain_text(app: Any, what: str, name: str, member: Any, options: Any, lines: list[str]) -> None:
    """Escape the formulas and names in a docstring, so that it reads as it does in `help`."""
    lines[:] = [
        line if line.lstrip().startswith((">>>", "...")) else MARKUP.sub(lambda m: m[1] or f"\\{m[2]}", line)
        for line in lines
    ]


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", as_plain_text, priority=0)
