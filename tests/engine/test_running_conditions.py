import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fastclf as fc
from fastclf.engine import threads
from tests.support import engine, python

SETUP = """
import numpy as np
from fastclf.metrics import roc_auc_score
y = np.arange(200_000) % 2
s = np.arange(200_000.0)
right = (100_001 / 2) / 100_000
"""
SMALL = "from fastclf.metrics import roc_auc_score as f; import numpy as np; "


def test_eight_threads_at_once():
    python(SETUP + """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(8) as pool:
    assert set(pool.map(lambda _: roc_auc_score(y, s), range(32))) == {right}
""")  # fmt: skip


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_after_the_parent():
    python(SETUP + """
import os, signal
roc_auc_score(y, s)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(roc_auc_score(y, s) != right)
assert os.waitpid(child, 0)[1] == 0
""")  # fmt: skip


def test_no_writable_cache_folder(tmp_path):
    """A file stands where each cache folder would go, which stops even the superuser."""
    copy = tmp_path / "fastclf"
    shutil.copytree(Path(fc.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in {path.parent for path in copy.rglob("*.py")}:
        (folder / "__pycache__").touch()
    blocked = str(copy / "py.typed" / "cache")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {SMALL}"
    code += "print(f([0, 1], [1.0, 2.0]), f.__code__.co_filename)"
    done = python(code, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_CACHE_DIR=blocked)
    assert done.stdout.startswith(f"1.0 {copy}")
    assert not list(tmp_path.rglob("*.nbi"))


def test_four_processes_on_one_empty_cache(tmp_path):
    def auc(dtype):
        code = SMALL + f"print(f([0, 1, 0, 1], np.array([1, 2, 3, 4], {dtype!r})))"
        return python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout

    def cached():
        return {path: path.stat().st_mtime for path in tmp_path.rglob("*.nbc")}

    dtypes = ["f8", "f4", "f8", "i2"]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(auc, dtypes)) == {"0.75\n"}
        compiled = cached()
        assert set(pool.map(auc, dtypes)) == {"0.75\n"}
    assert compiled
    assert cached() == compiled


def test_the_thread_setting(monkeypatch):
    monkeypatch.setenv("FASTCLF_THREADS", "3")
    assert fc.get_threads() == 3
    assert [len(threads.stripes(rows)) for rows in (1000, 10**7)] == [1, 3]
    monkeypatch.setattr(threads, "_setting", None)
    fc.set_threads(1)
    assert set(threads.run(lambda _: threading.get_ident(), range(9), 10**7)) == {
        threading.get_ident()
    }
    fc.set_threads(None)
    monkeypatch.setenv("FASTCLF_THREADS", "many")
    with pytest.raises(ValueError, match="FASTCLF_THREADS"):
        fc.get_threads()
    with pytest.raises(ValueError, match="1 or more"):
        fc.set_threads(0)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cpu_affinity_is_respected():
    code = "import os, fastclf; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert python(code + "print(fastclf.get_threads())", FASTCLF_THREADS="").stdout == "1\n"


def test_an_error_on_any_thread_reaches_the_caller():
    with engine(thread_count=3), pytest.raises(ZeroDivisionError):
        threads.run(lambda i: 1 / (i - 37), range(100), 100)
