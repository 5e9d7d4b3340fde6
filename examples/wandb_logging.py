"""Sends each row of a run's metrics to Weights & Biases, which you install and log in to yourself.

python examples/wandb_logging.py [STEPS]
"""

import sys

import canter


class WandbLogger(canter.Callback):
    def __init__(self, run):
        self.run = run
        # Plotted against Canter's clock. Its own may not go back, and a run that was killed repeats some steps.
        run.define_metric("*", step_metric="step")

    def on_metrics(self, training, row):
        self.run.log(row)


if __name__ == "__main__":
    import wandb

    steps = sys.argv[1] if sys.argv[1:] else "100k"
    with wandb.init(project="canter") as run:
        canter.train("ppo", "CartPole-v1", steps=steps, callbacks=[WandbLogger(run)])
