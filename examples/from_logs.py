"""From a plant's CSV to a policy, an estimate, fine-tuning and an export. Run it in this folder."""

from heating import Hall

import canter

columns = {"obs": ["inside", "outside", "price"], "action": "power", "reward": "profit", "episode": "day"}
logs = canter.Dataset("heating.csv", columns)

offline = canter.train("iql", data=logs, gamma=0.9, updates=10_000)  # No environment.
print(offline.policy({"inside": 18.5, "outside": 2, "price": 31}), "kW")
print(canter.offline.estimate(offline.policy, logs, gamma=0.9))

tuned = canter.train("iql", Hall, init_from=offline.path, data=logs, steps=10_000)  # Now with a simulator.
canter.export(tuned.path, "heating.onnx")
