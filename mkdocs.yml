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
  - Tutorials:
      - tutorials/student.md
      - tutorials/engineer.md
      - tutorials/researcher.md
  - "Guides: your problem":
      - guides/environments.md
      - guides/sets.md
      - guides/costs.md
      - guides/teams.md
      - guides/tensor-environments.md
      - guides/families.md
  - "Guides: a good policy":
      - guides/auto.md
      - guides/data.md
      - guides/rewards.md
      - guides/not-learning.md
      - guides/tuning.md
      - guides/deployment.md
      - guides/offline.md
      - guides/migrating.md
  - "Guides: runs":
      - guides/runs.md
      - guides/fine-tuning.md
      - guides/callbacks.md
      - guides/speed.md
      - guides/gpu.md
      - guides/clusters.md
  - "Guides: research":
      - guides/extending.md
      - guides/experience.md
      - guides/inside.md
      - guides/compilation.md
      - guides/studies.md
      - guides/reports.md
      - guides/linear.md
  - Reference:
      - reference/installing.md
      - reference/algorithms.md
      - reference/research.md
      - reference/settings.md
      - reference/api.md
      - reference/building-blocks.md
      - reference/formats.md
      - reference/architecture.md
      - reference/glossary.md
  - Evidence:
      - evidence/results.md
      - evidence/performance.md
