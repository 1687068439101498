# The engine and this workspace. Build it from the workspace's root; .env stays out of the image.
FROM python:3.13-slim

# git is for capsules, and curl for the health check.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl git \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 duly

COPY pyproject.toml constraints.txt README.md /engine/
COPY src /engine/src
RUN pip install --no-cache-dir --constraint /engine/constraints.txt "/engine[catalogue,postgres]"

WORKDIR /workspace
COPY flows flows
COPY beat beat
COPY policies policies
COPY workers workers
# A new volume takes the owner and mode of the folder that it covers.
RUN install --directory --owner duly --mode 0700 .duly reports memory drafts && chown duly .

USER 1000
ENV PYTHONUNBUFFERED=1
CMD ["celery", "-A", "workers", "worker"]
