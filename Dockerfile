# This file has never been built: docs/reference/installing.md says what has been run.
FROM python:3.11-slim

# Canter compiles its updates with gcc, and MuJoCo draws through Mesa's EGL.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libegl1 libgl1 libgl1-mesa-dri \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /canter
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
ARG EXTRAS=video
RUN pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

ENTRYPOINT ["canter"]
CMD ["train", "ppo", "CartPole-v1"]
