"""Run the benchmark suites, and print a Markdown table for each."""

import importlib
import json
from dataclasses import asdict
from pathlib import Path

import click

from .harness import table

SUITES = [
    "headline",
    "shapes",
    "adapters",
    "other_loaders",
    "datasets",
    "scale",
    "crowds",
    "tokenizing",
    "corpora",
    "packing",
    "recipes",
    "teacher",
    "students",
    "training",
]


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--corpus", default="python_docs", show_default=True, help="A text file, or a corpus's name.")
def main(suites, corpus):
    """Run SUITES, by default all. Each also leaves its rows in out/bench/."""
    for name in suites or SUITES:
        suite = importlib.import_module(f"benchmarks.{name}")
        click.echo(f"\n## {name}\n\n{suite.__doc__}\n")
        rows = []
        for row in suite.run(corpus):
            click.echo("; ".join(filter(None, row.cells())), err=True)
            rows.append(row)
        click.echo(table(rows))
        Path("out/bench").mkdir(parents=True, exist_ok=True)
        Path(f"out/bench/{name}.json").write_text(json.dumps([*map(asdict, rows)]))


if __name__ == "__main__":
    main()
