"""d3rlpy's IQL, run by a Python of its own: peer.py FOLDER SEED UPDATES EPISODE_SEED..."""

import json
import sys
import time
from pathlib import Path

import d3rlpy
import gymnasium
import numpy as np
import torch
from playing import play

folder, (seed, updates, *starts) = Path(sys.argv[1]), map(int, sys.argv[2:])
torch.set_num_threads(1)
d3rlpy.seed(seed)

began = time.perf_counter()
logs = np.load(folder / "logs.npz")
data = d3rlpy.dataset.MDPDataset(logs["obs"], logs["action"], logs["reward"], logs["terminated"], logs["truncated"])
scalers = d3rlpy.preprocessing.StandardObservationScaler(), d3rlpy.preprocessing.MinMaxActionScaler()
iql = d3rlpy.algos.IQLConfig(observation_scaler=scalers[0], action_scaler=scalers[1]).create("cpu:0")
iql.fit(data, updates, updates, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
rate = updates / (time.perf_counter() - began)

with gymnasium.make("Pendulum-v1") as env:
    score = np.mean([play(env, lambda obs: iql.predict(obs[None])[0], start) for start in starts])
(folder / "peer.json").write_text(json.dumps({"d3rlpy": score, "d3rlpy rate": rate}))
