"""The functions that `measurement.run_job` times, each in a new process."""
