"""An MCP server whose tools each run in a fresh sandbox. It needs matplotlib, and no config.

A host starts it with `python python_server.py`. Its tools can be handed files from the project.
"""

import csv
import io
import math
import statistics

from mcp.server.mcpserver import Image, MCPServer

from sandboxd import InputFile, ToolError, sandboxed

server = MCPServer("analysis")


@server.tool()
@sandboxed(profile={"limits": {"cpu_time": "1s"}})
def calculate(expression: str) -> float:
    """Evaluate a Python expression, with the math module's names at hand."""
    return eval(expression, vars(math))


@server.tool()
@sandboxed(profile={"inputs": ["{project}"]})
def mean(table: InputFile, column: str) -> float:
    """The mean of one column of a CSV file."""
    with table.open(newline="") as file:
        rows = csv.DictReader(file)
        if column not in (rows.fieldnames or []):
            raise ToolError(f"the columns are {rows.fieldnames}")
        return statistics.fmean(float(row[column]) for row in rows)


@server.tool()
@sandboxed(profile={"limits": {"time": "2m"}}, preload=True)
def plot(values: list[float], title: str = "") -> Image:
    """Draw a line through the values."""
    from matplotlib.figure import Figure

    figure, png = Figure(), io.BytesIO()
    figure.add_subplot(title=title).plot(values)
    figure.savefig(png, format="png")
    return Image(data=png.getvalue(), format="png")


if __name__ == "__main__":
    server.run()
