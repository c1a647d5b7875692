"""The programs that produce the timings of docs/speed.md. Run one as `python -m benchmarks.NAME`.

accelerator  throughput of training and encoding, against PyTorch, on generated data
peers        prediction, stain normalization, embedding and MIL, against other tools
scaling      time and peak memory on large slides and cohorts
commands     overhead of every command and API function
supply       throughput of the input pipeline alone
explore      indexing, maps and neighbor search on a million tiles
pages        load times of the HTML pages
"""
