"""A fit as one HTML page that needs no other file."""

import base64
import warnings
from html import escape

from matplotlib.figure import Figure

from canonjax.estimate.result import Fit
from canonjax.io.summary import Summary
from canonjax.plots import plot_fit, plot_validation
from canonjax.plots.figures import as_png
from canonjax.study.validate import Validation
from canonjax.tabulate import as_html

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; color: #222; }}
section {{ overflow-x: auto; }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; }}
th, td {{ padding: 2px 12px; border-bottom: 1px solid #ddd; }}
img {{ max-width: 100%; }}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


def report(source: str, notes: list[str], fit: Fit, summary: Summary, validation: Validation) -> str:
    parts = [f"<p>{escape(note)}</p>" for note in notes]
    parts.append(as_html([summary.tables[0], validation.table()]))
    parts += _figures(fit, validation)
    parts += ["<h2>The model</h2>", as_html(summary.tables[1:])]
    page = _PAGE.format(title=escape(f"A model of {source}"), body="\n".join(parts))
    return page.encode(errors="replace").decode()  # a file's name need not be valid text


def _figures(fit: Fit, validation: Validation) -> list[str]:
    plots = {
        "Prediction against data": (plot_validation, validation, "prediction"),
        "Residuals": (plot_validation, validation, "residuals"),
        "Frequency response" if fit.labels.inputs else "Spectrum": (plot_fit, fit, "bode"),
        "Poles": (plot_fit, fit, "poles"),
        "Convergence": (plot_fit, fit, "convergence"),
    }
    parts = []
    for title, (plot, subject, kind) in plots.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # the tables show such a name in full
            image = as_png(plot(subject, kind, figure=Figure(layout="constrained")))  # type: ignore[operator]
        parts.append(
            f'<h2>{title}</h2>\n<img alt="{title}" src="data:image/png;base64,{base64.b64encode(image).decode()}">'
        )
    return parts
