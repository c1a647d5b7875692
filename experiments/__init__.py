"""The programs that produce the figures of docs/results.md. Run `python -m experiments.NAME`.

generalization     a config's accuracy under increasing distribution shift
fusion             the effects of multi-scale fusion and of stain normalization
table_one          the multi-scale paper's Table I, with AlexNet
mil                multiple-instance learning on classic data sets and on mosaics
loss_curve         the multi-scale network's training loss, against PyTorch's
transfer           a PyTorch replication of a transfer-learning run
refit              what a refit gains on slides, and what it costs on other images
interval_coverage  the coverage of the reports' confidence intervals
"""

from bach_jax.cli.process import configure_process

configure_process()  # as the command does, before any experiment imports JAX
