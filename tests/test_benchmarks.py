"""The GPU check is rarely run, so its code runs here on the CPU, at a tiny size."""

import sys

import pytest
import tiny

from benchmarks import gpu

ABSENT = "snakemake", "pandas", "pydantic", "pyarrow", "ijson", "pyzstd", "tenacity", "charset_normalizer"


@pytest.mark.slow
def test_a_dry_run_of_the_gpu_check_needs_little_and_one_failure_hides_nothing(tmp_path):
    blocked = f"import sys\nsys.modules.update(dict.fromkeys({(*ABSENT, 'pytest')}))"  # so the first part fails
    (tmp_path / "sitecustomize.py").write_text(blocked)
    done = tiny.call([sys.executable, "-m", "benchmarks.gpu", "--dry-run"], tiny.ROOT, False, PYTHONPATH=str(tmp_path))
    assert done.returncode == 1 and "| tests | FAILED |" in done.stdout
    assert all(f"| {part} | ok |" in done.stdout for part in list(gpu.SECONDS)[1:]), done.stderr
