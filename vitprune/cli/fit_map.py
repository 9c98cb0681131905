"""`vitprune map`."""

import json
from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path

from vitprune.cli.output import DONE

SUMMARY = "Fit MAP to a table of samples, and print the best split of a budget."


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("table", type=Path, metavar="TABLE.csv", help="columns: attention_removed,gelu_removed,accuracy")
    add("--layers", type=int, required=True, help="blocks in the model")
    add("--budget", type=int, required=True, help="sites to remove")


def execute(table: Path, layers: int, budget: int, as_json: bool) -> int:
    from vitprune.analysis.text import degree_lines
    from vitprune.data.map_table import read_map_table
    from vitprune.predictor.polynomial import check_enough, fit_map
    from vitprune.predictor.studies import degree_study

    samples = read_map_table(table, layers)
    check_enough(samples, table)
    polynomial = fit_map(*samples)
    split = polynomial.best_split(budget)
    if as_json:
        fit = {
            "coefficients": polynomial.coefficients.tolist(),
            "cross_validation": list(map(asdict, polynomial.validation)),
        }
        print(json.dumps({"degree": polynomial.degree, **asdict(split), **fit}, indent=1))
        return DONE
    print(*degree_lines(degree_study(samples)), sep="\n")
    print(
        f"Remove {split.attention} attention layers and {split.gelu} GELUs: "
        f"predicted accuracy {split.predicted_accuracy:.2f}"
    )
    return DONE
