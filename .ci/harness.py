"""The benchmark's harness: timing, size limits, the last release's module, and output."""

import math
import os
import subprocess
import sys
import time
import types
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent

# A child's peak memory includes its parent's at the fork, so a small intermediate process measures.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


@dataclass
class Harness:
    """The settings of one benchmark run.

    Every part passes its sizes through limit_size and its repetitions through limit_repeats, so a
    smoke test is the same code with lower limits.
    """

    release_commit: str
    max_size: float = math.inf
    max_repeats: float = math.inf
    training_timeout: float = 300  # CPU seconds for one call of train_until_optimal

    def limit_size(self, size):
        """Return a grid side, state count, episode count or step count, capped at max_size."""
        return min(size, self.max_size)

    def limit_repeats(self, count):
        """Return a number of rounds, seeds or calls, capped at max_repeats."""
        return min(count, self.max_repeats)

    @cached_property
    def release(self):
        """The gridrl module at release_commit, read from git."""
        revision = f"{self.release_commit}:gridrl.py"
        source = subprocess.check_output(["git", "show", revision], cwd=ROOT)
        module = types.ModuleType("gridrl_release")
        # Register it before exec: dataclasses look up their module in sys.modules.
        sys.modules[module.__name__] = module
        exec(compile(source, revision, "exec"), vars(module))
        return module

    def run_interleaved(self, *jobs, rounds=5):
        """Call every job once per round, and return a list of results for each job.

        Interleaving exposes all jobs to the same changes in the host's load.
        """
        results_by_job = [[] for _ in jobs]
        for _ in range(self.limit_repeats(rounds)):
            for job, results in zip(jobs, results_by_job):
                results.append(job())
        return results_by_job

    def time_interleaved(self, *jobs, rounds=5):
        """Return each job's median CPU seconds over interleaved rounds."""
        timed_jobs = [partial(time_call, job) for job in jobs]
        return [median(samples) for samples in self.run_interleaved(*timed_jobs, rounds=rounds)]


def time_call(job):
    """Return the CPU seconds of job(), including the deallocation of its result."""
    start_time = time.process_time()
    job()
    return time.process_time() - start_time


def measure_command(*arguments):
    """Run gridrl.py in a new interpreter. Return its CPU seconds and peak memory in megabytes."""
    gridrl_command = [sys.executable, "gridrl.py", *map(os.fspath, arguments)]
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, *gridrl_command]
    seconds, megabytes = subprocess.check_output(command, cwd=ROOT, text=True).split()
    return float(seconds), float(megabytes)


def print_result(label, figure, detail=""):
    print(f"{label:<76}{figure:>9}   {detail}".rstrip(), flush=True)


def print_speedup(label, gridrl_seconds, baseline_seconds, note=""):
    """Print the baseline's time divided by gridrl's, and both times."""
    detail = f"{format_duration(gridrl_seconds)} vs {format_duration(baseline_seconds)}"
    if note:
        detail += f"; {note}"
    print_result(label, f"{baseline_seconds / gridrl_seconds:.2f}x", detail)


def format_duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.2f} ms"
