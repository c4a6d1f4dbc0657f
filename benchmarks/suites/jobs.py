import importlib.util
import sys
from pathlib import Path

# The shared jobs are loaded by location: with the checkout on sys.path, its fastclf would
# hide the commit that asv installed.
_spec = importlib.util.spec_from_file_location(
    "benchmarks", Path(__file__).parents[1] / "__init__.py"
)
sys.modules["benchmarks"] = importlib.util.module_from_spec(_spec)
JOBS = importlib.import_module("benchmarks.jobs").JOBS


class Jobs:
    params = (list(JOBS), [100_000, 4_000_000])
    param_names = ("job", "rows")
    timeout = 180

    def setup(self, job, rows):
        self.call = JOBS[job](rows)
        self.call()  # compile

    def time_job(self, job, rows):
        self.call()

    def peakmem_job(self, job, rows):
        self.call()


def timeraw_first_auc():
    return "from fastclf.metrics import roc_auc_score; roc_auc_score([0, 1], [0.2, 0.7])"
