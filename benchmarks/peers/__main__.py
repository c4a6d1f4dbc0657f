"""fastclf beside its peers, in one run, after checking that the answers agree.

Each section prints rows for a table of docs/benchmarks.md.
"""

import argparse
import importlib
import time

# A section is a function. Its module is imported only if it runs, so that its peers may be absent.
SECTIONS = {
    "whole_job": "processes",
    "first_run": "processes",
    "auc": "arrays",
    "drop_in": "arrays",
    "segments": "keys",
    "expressions": "keys",
    "slices": "slicing",
    "weak_slices": "slicing",
    "gauc": "keys",
    "ndcg": "learning",
    "accumulator": "learning",
    "classes": "learning",
    "bootstrap": "arrays",
    "score_shapes": "arrays",
    "key_shapes": "keys",
    "questions": "costs",
    "inference": "costs",
    "files": "costs",
    "growth": "costs",
    "report": "processes",
}

parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
parser.add_argument("--wheel", help="a precompiled wheel, for whole_job to run with an empty cache")
arguments = parser.parse_args()
if unknown := set(arguments.sections) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(sorted(unknown))}")
start = time.perf_counter()
for name in arguments.sections or SECTIONS:
    print(f"<!-- {name}, at {time.perf_counter() - start:.0f} s -->", flush=True)
    section = getattr(importlib.import_module(f"benchmarks.peers.{SECTIONS[name]}"), name)
    section(arguments.wheel) if name == "whole_job" else section()
