"""Measures how often the 95% intervals contain the true value, in simulated cohorts.

python -m experiments.interval_coverage
"""

from benchmarks.measurement import create_parser, print_header, print_row
from tests.support.interval_simulation import measure_scenarios


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--cohorts", type=int, default=500, help="cohorts per scenario")
    parser.add_argument("--patients", type=int, nargs="+", default=(10, 30, 200))
    arguments = parser.parse_args()
    print_header("Patients", "Metric", "Mean coverage", "Minimum coverage", "Mean width")
    for patient_count in arguments.patients:
        for name, results in measure_scenarios(patient_count, arguments.cohorts).items():
            coverage, width = results.T
            values = (f"{value:.3f}" for value in (coverage.mean(), coverage.min(), width.mean()))
            print_row(patient_count, name, *values)


if __name__ == "__main__":
    main()
