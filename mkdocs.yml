site_name: Canter
site_description: Deep reinforcement learning in which the readable algorithm is the fast one
use_directory_urls: false # So that site/index.html works straight from the disk.
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Canter: index.md
  - Starting:
      - A first run: first-run.md
      - A good policy with no choices: auto.md
      - Learning from logs and rules: data.md
      - Notebooks and editors: notebooks.md
      - From Stable-Baselines3 or DeepRL: migrating.md
      - Why is it not learning?: not-learning.md
  - Environments:
      - Your own environment: environments.md
      - Sets, graphs and text: sets.md
      - Costs and several aims: costs.md
      - Environments in tensors: tensor-environments.md
      - Families: families.md
      - Several agents: teams.md
      - Rewards and replay: rewards.md
  - Algorithms:
      - Algorithms: algorithms.md
      - Research algorithms: research.md
      - Your own algorithm: extending.md
      - Inside an agent: inside.md
      - Working with the replay: experience.md
      - Off-policy evaluation: offline.md
      - Linear methods: linear.md
  - Experiments:
      - Runs: runs.md
      - Studies: studies.md
      - Reports: reports.md
      - Tuning: tuning.md
      - Clusters: clusters.md
      - Deployment: deployment.md
  - Evidence:
      - Results: results.md
      - Performance: performance.md
  - Reference:
      - Installing and compatibility: installing.md
      - Settings: settings.md
      - API: api.md
      - For writing algorithms: building-blocks.md
      - Compilation: compilation.md
      - On a GPU: gpu.md
      - Formats: formats.md
      - Architecture: architecture.md
